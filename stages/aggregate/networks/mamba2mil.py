"""Mamba2MIL (Zhang et al., 2024): three stacks of Mamba-2 layers read the tiles forwards, backwards and by columns.

The tiles [N,512] are repeated up to a square count. Mamba-2's scan is the gated delta rule
without its erasing term: q = C, k = B, v = x, β = Δ and g = ΔA.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from wsi_pipeline.stages.aggregate.layers.causal_conv import CausalConv
from wsi_pipeline.stages.aggregate.layers.delta_rule import gated_delta_rule
from wsi_pipeline.stages.aggregate.layers.neighbours import fill_square, fold_square, square_side
from wsi_pipeline.stages.aggregate.layers.norms import RMSNorm
from wsi_pipeline.stages.aggregate.layers.pooling import AttentionPool, stem, step_bias

WIDTH = 512
INNER = 1024
HEADS = 16
STATE = 64
DEPTH = 2  # layers in each stack
LONGEST_KEPT = 4096  # beyond this, only one layer's activations exist at a time


class Mamba2Layer(nn.Module):
    """One residual layer on [N,512]."""

    def __init__(self) -> None:
        super().__init__()
        self.expand = nn.Linear(WIDTH, 2 * INNER + 2 * STATE + HEADS, bias=False)
        self.conv = CausalConv(INNER + 2 * STATE, bias=True)
        self.step_bias = nn.Parameter(step_bias(HEADS))
        self.log_rate = nn.Parameter(torch.empty(HEADS).uniform_(1, 16).log())  # A = −exp(this)
        self.skip = nn.Parameter(torch.ones(HEADS))
        self.norm = RMSNorm(INNER)
        self.out = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, tiles: Tensor) -> Tensor:
        if len(tiles) > LONGEST_KEPT:
            return tiles + checkpoint(self._mix, tiles, use_reentrant=False)
        return tiles + self._mix(tiles)

    def _mix(self, tiles: Tensor) -> Tensor:
        z, xbc, step = self.expand(tiles).split([INNER, INNER + 2 * STATE, HEADS], dim=1)
        x, b, c = F.silu(self.conv(xbc)).split([INNER, STATE, STATE], dim=1)
        x = x.view(len(x), HEADS, -1)
        step = F.softplus(step + self.step_bias)
        y = gated_delta_rule(c[:, None], b[:, None], x, step * -self.log_rate.exp(), step, scale=1.0, delta=False)
        return self.out(self.norm((x * self.skip[:, None] + y).flatten(1) * F.silu(z)))


def _by_columns(square: Tensor) -> Tensor:
    """Transpose the square whose rows lie one after another along dimension 0. This is its own inverse."""
    return square.unflatten(0, (square_side(len(square)), -1)).transpose(0, 1).flatten(0, 1)


class Mamba2MIL(nn.Module):
    width = WIDTH
    branch_ends = ("stacks.*.out",)

    def __init__(self, in_dim: int, *, dropout: float) -> None:
        super().__init__()
        self.stem = stem(in_dim, WIDTH, nn.GELU(), dropout)
        self.stacks = nn.ModuleList(nn.Sequential(*(Mamba2Layer() for _ in range(DEPTH))) for _ in range(3))
        self.norm = nn.LayerNorm(WIDTH)
        self.pool = AttentionPool(WIDTH)

    def forward(self, features: Tensor, cells: Tensor | None) -> tuple[Tensor, Tensor]:
        square = fill_square(self.stem(features))
        readings = zip(self.stacks, (square, square.flip(0), _by_columns(square)), strict=True)
        embedding, weights = self.pool(self.norm(torch.cat([stack(tiles) for stack, tiles in readings])))
        forwards, backwards, columns = weights.detach().chunk(3)
        attention = fold_square(forwards + backwards.flip(0) + _by_columns(columns), len(features))
        return embedding, attention
