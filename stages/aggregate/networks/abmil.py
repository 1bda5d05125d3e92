"""Gated ABMIL (Ilse et al., 2018): a = softmax over tiles of wᵀ(tanh(Vh) ⊙ σ(Uh)), on h [N,512]."""

from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.layers.pack import Pack
from wsi_pipeline.stages.aggregate.layers.pooling import GatedAttentionPool, stem

WIDTH = 512
HIDDEN = 128  # of the attention


class ABMIL(nn.Module):
    width = WIDTH
    packs = True
    takes_bfloat16 = True

    def __init__(self, in_dim: int, *, dropout: float) -> None:
        super().__init__()
        self.stem = stem(in_dim, WIDTH, nn.ReLU(), dropout)
        self.pool = GatedAttentionPool(WIDTH, HIDDEN)

    def forward(self, features: Tensor, cells: Tensor | None, pack: Pack | None = None) -> tuple[Tensor, Tensor]:
        return self.pool(self.stem(features), pack)
