"""Layers that several aggregators share. Tiles are rows."""

import math

import torch
from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.layers.pack import Pack


class Dropout(nn.Dropout):
    """Dropout with a mask from uniform numbers, which a CPU draws twice as fast as Bernoulli ones."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0 or x.device.type != "cpu":
            return super().forward(x)
        return x * torch.rand(x.shape).ge_(self.p).mul_(1 / (1 - self.p))


def stem(in_dim: int, width: int, activation: nn.Module, dropout: float) -> nn.Module:
    """Return the input layer: linear, activation, dropout."""
    return nn.Sequential(nn.Linear(in_dim, width), activation, Dropout(dropout))


class AttentionPool(nn.Module):
    """a = softmax over tiles of wᵀ f(Vh), with f = tanh unless given. Maps h [N,E] to Σ aᵢhᵢ [E] and a [N]."""

    def __init__(self, width: int, hidden: int = 128, activation: nn.Module | None = None) -> None:
        super().__init__()
        self.score = nn.Sequential(nn.Linear(width, hidden), activation or nn.Tanh(), nn.Linear(hidden, 1))

    def forward(self, tiles: Tensor, pack: Pack | None = None) -> tuple[Tensor, Tensor]:
        return _pooled(tiles, self.score(tiles), pack)


class GatedAttentionPool(nn.Module):
    """a = softmax over tiles of wᵀ(tanh(Vh) ⊙ σ(Uh)). Maps h [N,E] to Σ aᵢhᵢ [E] and a [N]."""

    def __init__(self, width: int, hidden: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.branches = nn.Linear(width, 2 * hidden)
        # Dropping each branch on its own keeps their product with probability (1 − p)².
        self.dropout = Dropout(1 - (1 - dropout) ** 2)
        self.score = nn.Linear(hidden, 1)

    def forward(self, tiles: Tensor, pack: Pack | None = None) -> tuple[Tensor, Tensor]:
        content, gate = self.branches(tiles).chunk(2, dim=1)
        return _pooled(tiles, self.score(self.dropout(content.tanh() * gate.sigmoid())), pack)


def _pooled(tiles: Tensor, scores: Tensor, pack: Pack | None) -> tuple[Tensor, Tensor]:
    """With a pack, both results have a row for each bag."""
    scores = widened(scores.squeeze(1))
    attention = scores.softmax(0) if pack is None else pack.softmax(scores)
    with torch.autocast(tiles.device.type, enabled=False):
        return attention @ widened(tiles), attention


def widened(x: Tensor) -> Tensor:
    """Return `x` in float32 at the least."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def top_indices(scores: Tensor, count: int) -> Tensor:
    """Return the columns of each row's `count` largest `scores` [R,M], or all M if fewer. Ties go to the first."""
    if count >= scores.shape[1]:
        return scores.argsort(dim=1, descending=True, stable=True)
    # topk is far cheaper than a sort but breaks ties as it likes, so rows with a tie at the cut are sorted.
    values, best = scores.topk(count + 1, dim=1)
    tied = torch.nonzero(values[:, -1] == values[:, -2]).squeeze(1)
    if len(tied):
        best[tied] = scores[tied].argsort(dim=1, descending=True, stable=True)[:, : count + 1]
    return best[:, :count]


def log_uniform_steps(count: int) -> Tensor:
    """Draw a state-space layer's first step sizes Δ, log-uniform in [0.001, 0.1]."""
    return torch.empty(count).uniform_(math.log(0.001), math.log(0.1)).exp()


def step_bias(count: int) -> Tensor:
    """Draw biases whose softplus is `log_uniform_steps`."""
    return log_uniform_steps(count).expm1().log()
