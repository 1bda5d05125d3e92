"""Exact attention of each query over the regions chosen for it. A region is 16 consecutive tiles.

Gathering every query's keys would copy 16·K keys and values a tile. Instead the queries that chose
a region are packed into blocks beside it, so a tile costs about K copies and the work is matrix products.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

REGION = 16
BLOCK = 16  # queries that meet one region in one matrix product
LARGEST_DENSE = 512  # up to this many tiles, masking all pairs is cheaper than packing


def region_count(tiles: int) -> int:
    return math.ceil(tiles / REGION)


def region_attention(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor | None) -> Tensor:
    """Attend with q, k, v [H,N,d] over each query's distinct regions `chosen` [N,K], or over all if None."""
    tiles = q.shape[1]
    if chosen is None:
        return F.scaled_dot_product_attention(q[None], k[None], v[None])[0]
    if tiles <= LARGEST_DENSE:
        allowed = chosen.new_zeros(tiles, region_count(tiles), dtype=torch.bool).scatter_(1, chosen, True)
        mask = allowed.repeat_interleave(REGION, dim=1)[:, :tiles]
        return F.scaled_dot_product_attention(q[None], k[None], v[None], attn_mask=mask)[0]
    packing = _Packing(chosen)
    return torch.stack([packing.attend(*head) for head in zip(q.unbind(), k.unbind(), v.unbind(), strict=True)])


class _Packing:
    """A seat for every (query, region) pair, in blocks of `BLOCK` seats that share a region."""

    def __init__(self, chosen: Tensor) -> None:
        tiles, choices = chosen.shape
        regions, order = chosen.flatten().sort(stable=True)
        demand = torch.bincount(regions, minlength=region_count(tiles))
        blocks = (demand + BLOCK - 1) // BLOCK
        spare = blocks * BLOCK - demand
        seats = torch.arange(len(order), device=chosen.device) + (spare.cumsum(0) - spare)[regions]

        self.region_of_block = torch.repeat_interleave(blocks)
        self.seat_of_pair = torch.empty_like(seats).index_copy_(0, order, seats)
        # Spare seats repeat the first pair. Nothing reads their results.
        self.pair_of_seat = seats.new_zeros(len(self.region_of_block) * BLOCK).index_copy_(0, seats, order)
        self.query_of_seat = self.pair_of_seat // choices
        self.padding = (chosen[..., None] * REGION + torch.arange(REGION, device=chosen.device) >= tiles).flatten(1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One head, on q, k, v [N,d]."""
        tiles, dim = q.shape
        seated = (q * dim**-0.5).index_select(0, self.query_of_seat).view(-1, BLOCK, dim)
        logits = torch.bmm(seated, self._by_block(k).mT).view(-1, REGION)
        logits = logits.index_select(0, self.seat_of_pair).view(tiles, -1)
        weights = logits.masked_fill(self.padding, -torch.inf).softmax(1).view(-1, REGION)
        shares = torch.bmm(weights.index_select(0, self.pair_of_seat).view(-1, BLOCK, REGION), self._by_block(v))
        return shares.view(-1, dim).index_select(0, self.seat_of_pair).view(tiles, -1, dim).sum(1)

    def _by_block(self, x: Tensor) -> Tensor:
        regions = F.pad(x, (0, 0, 0, -len(x) % REGION)).unflatten(0, (-1, REGION))
        return regions.index_select(0, self.region_of_block)
