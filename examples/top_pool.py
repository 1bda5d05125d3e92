"""An aggregator: attention over the best-scoring share of a bag's tiles. Use it as `--aggregator top_pool:TopPool`."""

import torch
from torch import Tensor, nn


class TopPool(nn.Module):
    def __init__(self, in_dim: int, hidden: int = 64, share: float = 0.5) -> None:
        super().__init__()
        self.width = hidden
        self.share = share
        self.project = nn.Sequential(nn.Linear(in_dim, hidden), nn.ReLU())
        self.score = nn.Linear(hidden, 1)

    def forward(self, features: Tensor, cells: Tensor | None) -> tuple[Tensor, Tensor]:
        tiles = self.project(features)
        scores = self.score(tiles).squeeze(1)
        attention = scores.masked_fill(scores < torch.quantile(scores, 1 - self.share), -torch.inf).softmax(0)
        return attention @ tiles, attention
