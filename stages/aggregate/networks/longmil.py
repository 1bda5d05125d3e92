"""LongMIL (Li et al., 2024): three transformer blocks on [N,384], with attention biased by distance on the grid.

Head h = 1…4 adds −4^(−h) · ⌊distance⌋ to its logits within a radius of 10 cells. Tiles further
apart are masked in the first two blocks, and get −4^(−h) · 100 in the third.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from wsi_pipeline.stages.aggregate.layers.neighbours import square_cells

WIDTH = 384
HEADS = 4
HIDDEN = 1536  # of the MLP
ATTENTION_DROPOUT = 0.05
RADIUS = 10
FAR = 100.0
QUERY_CHUNK = 256  # queries whose attention exists at one time


def distance_bias(queries: Tensor, keys: Tensor, far: float) -> Tensor:
    """Return [H,Q,K] for cells [Q,2] and [K,2], with `far` as the distance of pairs beyond the radius."""
    dx, dy = ((queries[:, axis, None] - keys[:, axis]).float() for axis in (0, 1))
    distance = (dx * dx + dy * dy).sqrt()
    slopes = 0.25 ** torch.arange(1, HEADS + 1, device=keys.device)
    return -slopes[:, None, None] * torch.where(distance <= RADIUS, distance.floor(), far)


class Block(nn.Module):
    """Maps tiles [N,384] at cells in raster order to new tiles, and the mean attention that each received [N]."""

    def __init__(self, local: bool) -> None:
        super().__init__()
        self.local = local
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))

    def forward(self, tiles: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = (x.transpose(0, 1) for x in self.qkv(self.norm(tiles)).view(len(tiles), 3, HEADS, -1).unbind(1))
        if len(tiles) <= QUERY_CHUNK:
            attended, received = self._attend(q, k, v, cells, cells)
        else:
            attended, received = self._attend_in_chunks(q, k, v, cells)
        tiles = tiles + self.out(attended)
        return tiles + self.mlp(tiles), received / (HEADS * len(tiles))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, q_cells: Tensor, k_cells: Tensor) -> tuple[Tensor, Tensor]:
        bias = distance_bias(q_cells, k_cells, torch.inf if self.local else FAR).to(q.dtype)
        weights = torch.baddbmm(bias, q, k.mT, alpha=q.shape[2] ** -0.5).softmax(2)
        attended = torch.bmm(F.dropout(weights, ATTENTION_DROPOUT, self.training), v)
        return attended.transpose(0, 1).flatten(1), weights.detach().sum((0, 1))

    def _attend_in_chunks(self, q: Tensor, k: Tensor, v: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        rows = cells[:, 1].contiguous()
        received = q.new_zeros(len(cells))
        outputs = []
        for queries, q_cells in zip(q.split(QUERY_CHUNK, dim=1), cells.split(QUERY_CHUNK), strict=True):
            near = slice(None)
            if self.local:
                bounds = torch.stack([q_cells[0, 1] - RADIUS, q_cells[-1, 1] + RADIUS + 1])
                near = slice(*torch.searchsorted(rows, bounds).tolist())
            attended, share = checkpoint(
                self._attend, queries, k[:, near], v[:, near], q_cells, cells[near], use_reentrant=False
            )
            outputs.append(attended)
            received[near] += share
        return torch.cat(outputs), received


class LongMIL(nn.Module):
    width = WIDTH
    branch_ends = ("blocks.*.out", "blocks.*.mlp.3")

    def __init__(self, in_dim: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(in_dim, WIDTH), nn.ReLU())
        self.blocks = nn.ModuleList(Block(local) for local in (True, True, False))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, features: Tensor, cells: Tensor | None) -> tuple[Tensor, Tensor]:
        tiles = self.stem(features)
        cells = square_cells(len(tiles), tiles.device) if cells is None else cells
        for block in self.blocks:
            tiles, attention = block(tiles, cells)
        embedding = self.norm(tiles.mean(0))
        return embedding, attention
