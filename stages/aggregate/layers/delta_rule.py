"""The gated delta rule in chunks, in plain torch (Yang et al., "Gated Delta Networks", 2025).

For each head, with a state S [K,V] and α = exp(g):

    e_t = β_t (v_t − α_t S_{t−1}ᵀ k_t)        or β_t v_t without `delta`, which is Mamba-2's scan
    S_t = α_t S_{t−1} + k_t e_tᵀ
    o_t = scale · S_tᵀ q_t

Within a chunk that starts from S, with tiles as rows, c_i = g_1 + … + g_i and Γ_ij = exp(c_i − c_j) for j ≤ i:

    (I + strictly_lower(diag(β) Γ ⊙ KKᵀ)) E = diag(β) (V − diag(exp c) K S)
    O = scale · (diag(exp c) Q S + (Γ ⊙ QKᵀ) E)
    S ← exp(c_last) S + Kᵀ diag(Γ_last) E
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.layers.pooling import widened
from wsi_pipeline.stages.aggregate.layers.tables import cached_when_small

CHUNK = 64
FORGET = -40.0  # a log α that leaves nothing. Lower ones would only underflow, which is slow.


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, scale: float, delta: bool = True
) -> Tensor:
    """Return o [N,H,V] from a zero state, for q, k [N,H,K] (or [N,1,K], shared), v [N,H,V] and g, beta [N,H]."""
    if len(q) > CHUNK:
        return continue_rule(q, k, v, g, beta, None, scale=scale, delta=delta)[0]
    return short_rules(q[None], k[None], v[None], g[None], beta[None], scale=scale, delta=delta)[0]


def short_rules(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, scale: float, delta: bool) -> Tensor:
    """As `gated_delta_rule`, for a batch [B,N,...] of sequences that are each taken as one chunk."""
    with torch.autocast(q.device.type, enabled=False):
        q, k, v, g, beta = (widened(x).transpose(1, 2).contiguous() for x in (q, k, v, g, beta))
        decay = _decay_between(g)
        read = decay * (q @ k.mT)
        # With no state to carry, reading and writing fold into one [N,N] map of the values.
        if delta:
            read = torch.linalg.solve_triangular(
                _overlap(k, beta, decay), read, upper=False, left=False, unitriangular=True
            )
        return ((read * (scale * beta).unsqueeze(-2)) @ v).transpose(1, 2)


def continue_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, *, scale: float, delta: bool = True
) -> tuple[Tensor, Tensor]:
    """As `gated_delta_rule`, but start from `state` [H,K,V] (zero if None) and return the last state too.

    The large products are taken in the precision of `v`. Decay, the solve and the state have float32 at the least.
    """
    tiles = len(q)
    with torch.autocast(q.device.type, enabled=False):
        q, k, v, g, beta = map(_in_chunks, (q.to(v.dtype), k.to(v.dtype), v, widened(g), widened(beta)))
        decay = _decay_between(g)
        from_start = g.cumsum(-1).exp().unsqueeze(-1)
        write = beta.unsqueeze(-1).to(v.dtype)
        if delta:
            write = _Inverse.apply(_overlap(k, beta, decay), v.dtype) * write.mT
        # Unbinding once keeps the backward pass linear: a slice per chunk would cost a whole-bag gradient each.
        writes = write.unbind()
        kept = from_start[..., -1:, :].unbind()
        decay = decay.to(v.dtype)
        from_start = from_start.to(v.dtype)
        erasers = (-from_start * k).unbind() if delta else ()
        keys = (decay[..., -1, :, None] * k).mT.unbind()

        if state is None:
            state = g.new_zeros(v.shape[1], k.shape[-1], v.shape[-1])
        reads = (scale * decay * (q @ k.mT)).unbind()
        queries = (scale * from_start * q).unbind()
        outputs = []
        for i, values in enumerate(v.unbind()):
            held = state.to(v.dtype)
            written = torch.bmm(writes[i], torch.baddbmm(values, erasers[i], held)) if delta else writes[i] * values
            outputs.append(torch.bmm(reads[i], written).baddbmm_(queries[i], held).transpose(0, 1))
            state = torch.bmm(keys[i], written).to(state.dtype).addcmul_(kept[i], state)
        out = torch.cat(outputs)
        if len(out) > tiles:
            out = out[:tiles]
        return out, state


class _Inverse(torch.autograd.Function):
    """(I + strictly_lower(A))⁻¹. Its gradient takes two products, which cost far less than a second solve."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device).expand_as(matrix)
        # LAPACK works by columns, so the transposed problem needs no transposed copy.
        inverse = torch.linalg.solve_triangular(matrix.mT, identity, upper=True, unitriangular=True).mT.to(dtype)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (inverse,) = ctx.saved_tensors
        return (inverse.mT @ grad @ inverse.mT).tril_(-1).neg_(), None


def _in_chunks(x: Tensor) -> Tensor:
    """Turn [N,H,...] into [chunks,H,size,...], with the least padding. Zero g and β leave the state alone."""
    chunks = math.ceil(len(x) / CHUNK)
    padding = -len(x) % chunks
    if padding:
        x = F.pad(x, (0, 0) * (x.dim() - 1) + (0, padding))
    return x.unflatten(0, (chunks, -1)).transpose(1, 2).contiguous()


@cached_when_small
def _triangles(size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    ones = torch.ones(size, size, dtype=dtype, device=device)
    return ones.tril(), ones.tril(-1)


def _decay_between(g: Tensor) -> Tensor:
    """Return Γ [...,size,size] from g [...,size].

    Each exponent is summed directly as g_{j+1} + … + g_i. A difference of running sums would lose
    digits under strong decay, and overflow above the diagonal.
    """
    lower, strictly_lower = _triangles(g.shape[-1], g.dtype, g.device)
    return ((g.unsqueeze(-2) * lower) @ strictly_lower).clamp(min=FORGET).exp() * lower


def _overlap(k: Tensor, beta: Tensor, decay: Tensor) -> Tensor:
    """Return diag(β) Γ ⊙ KKᵀ, of which a unit-triangular solve reads only the strictly lower part."""
    return beta.unsqueeze(-1) * decay * (k @ k.mT)
