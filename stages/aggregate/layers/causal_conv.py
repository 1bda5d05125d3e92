"""A short causal depthwise convolution along the tiles, as shifted multiply-adds.

On CPU this is several times as fast as `conv1d`, and it needs no transposed or padded copy.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

TAPS = 4


def _shifted_sum(x: Tensor, weight: Tensor) -> Tensor:
    taps = weight.unbind()
    out = x * taps[0]
    for lag in range(1, min(TAPS, len(x))):
        out[lag:].addcmul_(x[:-lag], taps[lag])
    return out


class _ShiftedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _shifted_sum(x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        taps = weight.unbind()
        grad_x = grad * taps[0]
        grad_weight = torch.zeros_like(weight)
        torch.sum(grad * x, 0, out=grad_weight[0])
        for lag in range(1, min(TAPS, len(x))):
            later = grad[lag:]
            grad_x[:-lag].addcmul_(later, taps[lag])
            torch.sum(later * x[:-lag], 0, out=grad_weight[lag])
        return grad_x, grad_weight


class CausalConv(nn.Module):
    """y_t = Σ_lag w_lag ⊙ x_{t−lag} (+ b) for lags 0 to 3, on x [N,C]. Initialised as `nn.Conv1d` is."""

    def __init__(self, channels: int, bias: bool) -> None:
        super().__init__()
        bound = TAPS**-0.5
        self.weight = nn.Parameter(torch.empty(TAPS, channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(channels).uniform_(-bound, bound)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        convolve = _ShiftedSum.apply if torch.is_grad_enabled() else _shifted_sum
        out = convolve(x, self.weight.to(x.dtype))
        return out if self.bias is None else out + self.bias
