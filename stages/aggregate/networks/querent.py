"""Querent (arXiv 2501.18984), reimplemented from a description: each tile attends to its K most relevant regions.

Tiles are cut into M regions of 16 along a Hilbert curve. With Z [N,256] the block's normalised input,
and lo, hi [M,256] its channel-wise extremes in each region, tile i scores region r as

    s_ir = max(|f_q(z_i) · f_min(lo_r)|, |f_q(z_i) · f_max(hi_r)|) / 8

A hard choice passes no gradient, so the scorer learns to predict full attention's mass in each region.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.layers.neighbours import hilbert_order
from wsi_pipeline.stages.aggregate.layers.pack import Pack
from wsi_pipeline.stages.aggregate.layers.pooling import AttentionPool, Dropout, stem, top_indices, widened
from wsi_pipeline.stages.aggregate.layers.region_attention import REGION, region_attention, region_count

WIDTH = 256
HEADS = 4
HIDDEN = 512  # of the MLP
SCORE_DIM = 64
QUERY_CHUNK = 256  # queries whose scores over all regions exist at one time
DISTILLED_QUERIES = 128
DISTILLATION_WEIGHT = 0.1


class RegionScorer(nn.Module):
    """The maps f_q, f_max and, unless only maxima are wanted, f_min."""

    def __init__(self, use_minimum: bool) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, SCORE_DIM)
        self.maximum = nn.Linear(WIDTH, SCORE_DIM)
        self.minimum = nn.Linear(WIDTH, SCORE_DIM) if use_minimum else None

    def summarise(self, tiles: Tensor) -> list[Tensor]:
        """Return the regions' projected extremes, each [M,64]."""
        # Repeating the last tile fills the last region without moving its extremes.
        regions = torch.cat([tiles, tiles[-1:].expand(-len(tiles) % REGION, -1)]).view(-1, REGION, WIDTH)
        summaries = [self.maximum(regions.amax(1))]
        if self.minimum is not None:
            summaries.append(self.minimum(regions.amin(1)))
        return summaries

    def forward(self, queries: Tensor, summaries: list[Tensor]) -> Tensor:
        """Return s [Q,M] for the tiles `queries` [Q,256]."""
        projected = self.query(queries) * SCORE_DIM**-0.5
        scores = [F.linear(projected, summary).abs() for summary in summaries]
        return torch.maximum(*scores) if len(scores) == 2 else scores[0]


class SparseAttention(nn.Module):
    """Maps Z [N,256] to the attention's output [N,256] and, in training, the scorer's loss."""

    def __init__(self, selection: str, metadata: str, top_k: int) -> None:
        super().__init__()
        self.selection = selection
        self.top_k = top_k
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.scorer = RegionScorer(metadata == "minmax") if selection == "query" else None

    def forward(self, tiles: Tensor, pack: Pack | None = None) -> tuple[Tensor, Tensor | None]:
        projected = widened(self.qkv(tiles))
        sizes = [len(tiles)] if pack is None else list(pack.sizes)
        # Scores in bfloat16 would tie, and the attention's matrix products are too small to gain from it.
        with torch.autocast(tiles.device.type, enabled=False):
            attended, losses = zip(*map(self._attend, tiles.split(sizes), projected.split(sizes)), strict=True)
        present = [loss for loss in losses if loss is not None]
        mixed = self.out(torch.cat(attended))
        loss = torch.stack(present).sum() / len(sizes) if present else None
        return mixed, loss

    def _attend(self, tiles: Tensor, projected: Tensor) -> tuple[Tensor, Tensor | None]:
        q, k, v = projected.view(len(tiles), 3, HEADS, -1).permute(1, 2, 0, 3).unbind()
        chosen = self.choose(tiles)
        attended = region_attention(q, k, v, chosen).transpose(0, 1).flatten(1)
        if self.training and chosen is not None and self.scorer is not None:
            return attended, _distillation_loss(self.scorer, tiles.detach(), q.detach(), k.detach())
        return attended, None

    @torch.no_grad()
    def choose(self, tiles: Tensor) -> Tensor | None:
        """Return each tile's regions [N,K], or None where K covers them all."""
        regions = region_count(len(tiles))
        if self.top_k >= regions:
            return None
        if self.scorer is not None:
            summaries = self.scorer.summarise(tiles)
            chosen = tiles.new_empty(len(tiles), self.top_k, dtype=torch.int64)
            for rows, queries in zip(chosen.split(QUERY_CHUNK), tiles.split(QUERY_CHUNK), strict=True):
                rows.copy_(top_indices(self.scorer(queries, summaries), self.top_k))
            return chosen
        if self.selection == "fixed":
            spread = (2 * torch.arange(self.top_k, device=tiles.device) + 1) * regions // (2 * self.top_k)
            return spread.expand(len(tiles), -1)
        generator = None if self.training else torch.Generator().manual_seed(0)
        return _random_subsets(len(tiles), regions, self.top_k, generator).to(tiles.device)


def _random_subsets(rows: int, population: int, size: int, generator: torch.Generator | None) -> Tensor:
    """Draw `size` distinct numbers below `population` for each row, by Floyd's algorithm."""
    drawn = torch.empty(rows, size, dtype=torch.int64)
    for column, largest in enumerate(range(population - size, population)):
        candidate = torch.randint(largest + 1, (rows, 1), generator=generator)
        drawn[:, column] = torch.where((drawn[:, :column] == candidate).any(1), largest, candidate[:, 0])
    return drawn


def region_mass(q: Tensor, k: Tensor) -> Tensor:
    """Return [Q,M]: full attention of q [H,Q,d] over k [H,N,d], averaged over heads and summed in regions."""
    mass = q.new_zeros(q.shape[1], region_count(k.shape[1]) * REGION)
    for queries, keys in zip(q * q.shape[-1] ** -0.5, k, strict=True):
        mass[:, : len(keys)] += (queries @ keys.T).softmax(1)
    return mass.unflatten(1, (-1, REGION)).sum(2) / len(q)


def _distillation_loss(scorer: RegionScorer, tiles: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """0.1 · mean KL(region mass ‖ softmax s) over a sample of queries."""
    sample = torch.randperm(len(tiles))[:DISTILLED_QUERIES].to(tiles.device)
    predicted = scorer(tiles[sample], scorer.summarise(tiles)).log_softmax(1)
    return DISTILLATION_WEIGHT * F.kl_div(predicted, region_mass(q[:, sample], k), reduction="batchmean")


class Querent(nn.Module):
    """Input layer, one pre-norm block of sparse attention and MLP, LayerNorm, attention pooling."""

    width = WIDTH
    packs = True
    takes_bfloat16 = True
    branch_ends = ("attention.out", "mlp.3")
    pooling_layers = ("pool",)

    def __init__(self, in_dim: int, *, dropout: float, selection: str, metadata: str, top_k: int) -> None:
        super().__init__()
        self.stem = stem(in_dim, WIDTH, nn.GELU(), dropout)
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention = SparseAttention(selection, metadata, top_k)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
        self.dropout = Dropout(dropout)
        self.norm = nn.LayerNorm(WIDTH)
        self.pool = AttentionPool(WIDTH)

    def order(self, cells: Tensor) -> Tensor:
        return hilbert_order(cells)

    def forward(
        self, features: Tensor, cells: Tensor | None, pack: Pack | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        tiles = widened(self.stem(features))
        attended, scorer_loss = self.attention(self.attention_norm(tiles), pack)
        tiles = tiles + self.dropout(attended)
        tiles = tiles + self.dropout(self.mlp(tiles))
        embedding, attention = self.pool(self.norm(tiles), pack)
        return embedding, attention, scorer_loss
