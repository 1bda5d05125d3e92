"""MambaMIL (Yang et al., 2024): Mamba blocks that scan the tiles twice, in order and in strides of 5.

A block projects [N,512] to x and z [N,1024], and returns W_o((scan₁(x) + scan₂(x)) ⊙ SiLU(z)).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.layers.causal_conv import CausalConv
from wsi_pipeline.stages.aggregate.layers.pooling import AttentionPool, stem, step_bias
from wsi_pipeline.stages.aggregate.layers.selective_scan import selective_scan

WIDTH = 512
INNER = 1024
STATE = 16
STEP_RANK = 32  # of the map from a tile to its step sizes Δ
STRIDE = 5
BLOCKS = 2


class Branch(nn.Module):
    """Convolution, SiLU, selective scan and skip, on x [N,1024]."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = CausalConv(INNER, bias=True)
        self.select = nn.Linear(INNER, STEP_RANK + 2 * STATE, bias=False)
        self.step = nn.Linear(STEP_RANK, INNER)
        self.step.bias = nn.Parameter(step_bias(INNER))
        self.log_rate = nn.Parameter(torch.arange(1.0, STATE + 1).log().repeat_interleave(INNER))  # A = −exp(this)
        self.skip = nn.Parameter(torch.ones(INNER))

    def forward(self, x: Tensor) -> Tensor:
        x = F.silu(self.conv(x))
        step, b, c = self.select(x).split([STEP_RANK, STATE, STATE], dim=1)
        a = -self.log_rate.exp().view(STATE, INNER)
        scanned = selective_scan(x, F.softplus(self.step(step)), a, b, c, doubling=x.device.type != "cpu")
        return torch.addcmul(scanned, x, self.skip)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.expand = nn.Linear(WIDTH, 2 * INNER, bias=False)
        self.ordered = Branch()
        self.strided = Branch()
        self.out = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, tiles: Tensor) -> Tensor:
        x, z = self.expand(self.norm(tiles)).chunk(2, dim=1)
        reordered = F.pad(x, (0, 0, 0, -len(x) % STRIDE)).view(-1, STRIDE, INNER).transpose(0, 1).flatten(0, 1)
        restored = self.strided(reordered).view(STRIDE, -1, INNER).transpose(0, 1).flatten(0, 1)[: len(x)]
        return tiles + self.out((self.ordered(x) + restored) * F.silu(z))


class MambaMIL(nn.Module):
    width = WIDTH
    branch_ends = ("blocks.*.out",)

    def __init__(self, in_dim: int, *, dropout: float) -> None:
        super().__init__()
        self.stem = stem(in_dim, WIDTH, nn.GELU(), dropout)
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.pool = AttentionPool(WIDTH)

    def forward(self, features: Tensor, cells: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.pool(self.norm(self.blocks(self.stem(features))))
