"""Normalisation by length along the last dimension. Torch's CPU RMSNorm takes about twice as many passes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


class _ByLength(torch.autograd.Function):
    """y = x / √(share · Σx² + eps)"""

    @staticmethod
    def forward(ctx: Any, x: Tensor, share: float, eps: float) -> Tensor:
        factor = _factor(x, share, eps)
        y = x * factor
        ctx.save_for_backward(y, factor)
        ctx.share = share
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        y, factor = ctx.saved_tensors
        along = (grad * y).sum(-1, keepdim=True)
        return torch.addcmul(grad, y, along, value=-ctx.share).mul_(factor), None, None


def _factor(x: Tensor, share: float, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(torch.full_like(length, eps), length, length, value=share).rsqrt_()


def _by_length(x: Tensor, share: float, eps: float) -> Tensor:
    """`torch.vmap` refuses a hand-written backward pass, so it is there only when needed."""
    return _ByLength.apply(x, share, eps) if torch.is_grad_enabled() else x * _factor(x, share, eps)


def unit_length(x: Tensor) -> Tensor:
    """Return x / √(Σx² + 1e-6)."""
    return _by_length(x, 1.0, 1e-6)


class RMSNorm(nn.Module):
    """weight ⊙ x / √(mean x² + 1e-5)"""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return _by_length(x, 1 / x.shape[-1], 1e-5) * self.weight.to(x.dtype)
