"""WiKG (Li et al., 2024): each tile gathers from the 6 tiles whose tails t best match its head h, both [N,512].

With p_ij the softmax of h_i · t_j / √512 over those neighbours:

    r_ij  = p_ij t_j + (1 − p_ij) h_i
    n_i   = Σ_j softmax_j(t_j · tanh(h_i + r_ij)) t_j
    out_i = LeakyReLU(W₁(h_i + n_i)) + LeakyReLU(W₂(h_i ⊙ n_i))
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.layers.pooling import AttentionPool, Dropout, top_indices

WIDTH = 512
POOL_HIDDEN = 256
NEIGHBOURS = 6
DROPOUT = 0.3
QUERY_CHUNK = 256


@torch.no_grad()
def nearest_tails(heads: Tensor, tails: Tensor) -> Tensor:
    """Return each head's best tails [N,min(6,N)], holding only a chunk of the N² scores at a time."""
    nearest = heads.new_empty(len(heads), min(NEIGHBOURS, len(tails)), dtype=torch.int64)
    for rows, chunk in zip(nearest.split(QUERY_CHUNK), heads.split(QUERY_CHUNK), strict=True):
        rows.copy_(top_indices(chunk @ tails.T, NEIGHBOURS))
    return nearest


def gather_neighbours(heads: Tensor, tails: Tensor) -> Tensor:
    """Return n [N,512]."""
    near = tails.index_select(0, nearest_tails(heads, tails).flatten()).view(len(heads), -1, WIDTH)
    heads = heads.unsqueeze(1)
    p = ((near * heads).sum(2, keepdim=True) * WIDTH**-0.5).softmax(1)
    gate = torch.addcmul(2 * heads, p, near - heads).tanh()  # h + r
    return ((near * gate).sum(2, keepdim=True).softmax(1) * near).sum(1)


class WiKG(nn.Module):
    width = WIDTH

    def __init__(self, in_dim: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(in_dim, WIDTH), nn.LeakyReLU())
        self.ends = nn.Linear(WIDTH, 2 * WIDTH)
        self.of_sum = nn.Linear(WIDTH, WIDTH)
        self.of_product = nn.Linear(WIDTH, WIDTH)
        self.dropout = Dropout(DROPOUT)
        self.pool = AttentionPool(WIDTH, POOL_HIDDEN, nn.LeakyReLU())
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, features: Tensor, cells: Tensor | None) -> tuple[Tensor, Tensor]:
        tiles = self.stem(features)
        heads, tails = self.ends((tiles + tiles.mean(0)) / 2).chunk(2, dim=1)
        gathered = gather_neighbours(heads, tails)
        tiles = F.leaky_relu(self.of_sum(heads + gathered)) + F.leaky_relu(self.of_product(heads * gathered))
        pooled, attention = self.pool(self.dropout(tiles))
        embedding = self.norm(pooled)
        return embedding, attention
