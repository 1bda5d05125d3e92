"""Mamba's selective scan (Gu and Dao, 2023) in plain torch, with its own backward pass.

For x, Δ [N,D], A [S,D] and B, C [N,S], with a state h [S,D] that starts at zero:

    h_t = exp(Δ_t A) ⊙ h_{t−1} + B_t (Δ_t ⊙ x_t)ᵀ
    y_t = h_tᵀ C_t

The states of a long sequence are not kept: the backward pass rebuilds each chunk's from the one before it.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

CPU_CHUNK = 16  # tiles, whose states stay in cache
DEVICE_CHUNK = 256  # A GPU wants few, large kernels.
LONGEST_KEPT = 256  # tiles of a sequence whose states are kept for the backward pass


def selective_scan(x: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, *, doubling: bool) -> Tensor:
    """Return y [N,D]. `doubling` takes log-many large steps, which suits a GPU, in place of one small step a tile."""
    return _Scan.apply(x * step, step, a, b, c, doubling)


def _accumulate(states: Tensor, links: Tensor, backwards: bool, doubling: bool) -> None:
    """In place, add to each of `states` [T,...] its finished neighbour times the one of `links` [T−1,...] between."""
    if not doubling:
        rows = states.unbind()
        factors = links.unbind()
        if backwards:
            rows, factors = rows[::-1], factors[::-1]
        for row, neighbour, factor in zip(rows[1:], rows, factors, strict=False):
            row.addcmul_(neighbour, factor)
        return
    span = 1
    while span < len(states):
        target, source = (states[:-span], states[span:]) if backwards else (states[span:], states[:-span])
        target += links * source
        links = links[span:] * links[:-span]
        span *= 2


def _chunk_states(
    drive: Tensor, step: Tensor, a: Tensor, b: Tensor, before: Tensor, doubling: bool
) -> tuple[Tensor, Tensor]:
    """Return a chunk's decays and states, each [T,S,D], given the state `before` it."""
    decay = (step.unsqueeze(1) * (a / math.log(2))).exp2_()  # exp2 is the faster kernel
    states = b.unsqueeze(2) * drive.unsqueeze(1)
    states[0].addcmul_(decay[0], before)
    _accumulate(states, decay[1:], False, doubling)
    return decay, states


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, drive: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, doubling: bool) -> Tensor:
        size = DEVICE_CHUNK if doubling else CPU_CHUNK
        ctx.save_for_backward(drive, step, a, b, c)
        ctx.doubling = doubling
        ctx.chunks = []
        out = torch.empty_like(drive)
        before = torch.zeros_like(a)
        for start in range(0, len(drive), size):
            rows = slice(start, start + size)
            decay, states = _chunk_states(drive[rows], step[rows], a, b[rows], before, doubling)
            out[rows] = torch.bmm(c[rows].unsqueeze(1), states).squeeze(1)
            ctx.chunks.append((rows, before, (decay, states) if len(drive) <= LONGEST_KEPT else None))
            before = states[-1].clone()
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, None]:
        drive, step, a, b, c = ctx.saved_tensors
        grad_drive, grad_step, grad_b, grad_c = (torch.empty_like(x) for x in (drive, step, b, c))
        grad_a = torch.zeros_like(a)
        from_later = torch.zeros_like(a)
        for rows, before, kept in reversed(ctx.chunks):
            decay, states = kept or _chunk_states(drive[rows], step[rows], a, b[rows], before, ctx.doubling)
            upstream = grad[rows].unsqueeze(1)
            grad_c[rows] = torch.bmm(upstream, states.mT).squeeze(1)

            adjoint = c[rows].unsqueeze(2) * upstream
            adjoint[-1] += from_later
            _accumulate(adjoint, decay[1:], True, ctx.doubling)
            grad_drive[rows] = torch.bmm(b[rows].unsqueeze(1), adjoint).squeeze(1)
            grad_b[rows] = torch.bmm(drive[rows].unsqueeze(1), adjoint.mT).squeeze(1)

            # The same buffer becomes the gradient of each previous state, then of the exponent ΔA.
            from_later = adjoint.mul_(decay)[0].clone()
            adjoint[0] *= before
            adjoint[1:] *= states[:-1]
            grad_step[rows] = (adjoint * a).sum(1)
            grad_a += adjoint.mul_(step[rows].unsqueeze(1)).sum(0)
        return grad_drive, grad_step, grad_a, grad_b, grad_c, None
