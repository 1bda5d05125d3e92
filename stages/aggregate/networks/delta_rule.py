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

import torch
from torch import Tensor
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.networks.tables import cached_when_small

CHUNK = 64


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, scale: float, delta: bool = True
) -> Tensor:
    """Return o [N,H,V] from a zero state, for q, k [N,H,K] (or [N,1,K], shared), v [N,H,V] and g, beta [N,H]."""
    if len(q) > CHUNK:
        return continue_rule(q, k, v, g, beta, None, scale=scale, delta=delta)[0]
    with torch.autocast(q.device.type, enabled=False):
        q, k, v, g, beta = (_widened(x).transpose(0, 1) for x in (q, k, v, g, beta))
        decay = _decay_between(g)
        read = decay * (q @ k.mT)
        # With no state to carry, reading and writing fold into one [N,N] map of the values.
        if delta:
            read = torch.linalg.solve_triangular(
                _overlap(k, beta, decay), read, upper=False, left=False, unitriangular=True
            )
        return torch.bmm(read * (scale * beta).unsqueeze(1), v).transpose(0, 1)


def continue_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, *, scale: float, delta: bool = True
) -> tuple[Tensor, Tensor]:
    """As `gated_delta_rule`, but start from `state` [H,K,V] (zero if None) and return the last state too."""
    tiles = len(q)
    with torch.autocast(q.device.type, enabled=False):
        q, k, v, g, beta = (_in_chunks(_widened(x)) for x in (q, k, v, g, beta))
        decay, from_start = _decay_between(g), g.cumsum(-1).exp().unsqueeze(-1)
        if delta:
            write = torch.linalg.solve_triangular(
                _overlap(k, beta, decay), torch.diag_embed(beta), upper=False, unitriangular=True
            )
        # Unbinding once keeps the backward pass linear: a slice per chunk would cost a whole-bag gradient each.
        writes = (write if delta else beta.unsqueeze(-1)).unbind()
        erasers = (from_start * k).unbind() if delta else ()
        reads, queries = (decay * (q @ k.mT)).unbind(), (from_start * q).unbind()
        keys, kept = (decay[..., -1, :, None] * k).mT.unbind(), from_start[..., -1:, :].unbind()

        if state is None:
            state = v.new_zeros(v.shape[1], k.shape[-1], v.shape[-1])
        outputs = []
        for i, values in enumerate(v.unbind()):
            if delta:
                written = torch.bmm(writes[i], torch.baddbmm(values, erasers[i], state, alpha=-1))
            else:
                written = writes[i] * values
            read = torch.baddbmm(torch.bmm(reads[i], written), queries[i], state, beta=scale, alpha=scale)
            outputs.append(read.transpose(0, 1))
            state = torch.baddbmm(kept[i] * state, keys[i], written)
        out = torch.cat(outputs)
        return out if len(out) == tiles else out[:tiles], state


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def _in_chunks(x: Tensor) -> Tensor:
    """Turn [N,H,...] into [chunks,H,size,...], with the least padding. Zero g and β leave the state alone."""
    chunks = -(-len(x) // CHUNK)
    if padding := -len(x) % chunks:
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
    return ((g.unsqueeze(-2) * lower) @ strictly_lower).exp() * lower


def _overlap(k: Tensor, beta: Tensor, decay: Tensor) -> Tensor:
    """Return diag(β) Γ ⊙ KKᵀ, of which a unit-triangular solve reads only the strictly lower part."""
    return beta.unsqueeze(-1) * decay * (k @ k.mT)
