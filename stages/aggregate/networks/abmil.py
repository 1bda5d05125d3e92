"""Gated ABMIL (Ilse et al., 2018): a = softmax over tiles of wᵀ(tanh(Vh) ⊙ σ(Uh)), on h [N,512]."""

from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.networks.base import Aggregator, Output, output
from wsi_pipeline.stages.aggregate.networks.layers import GatedAttentionPool, stem
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings

WIDTH, HIDDEN = 512, 128


class ABMIL(Aggregator):
    def __init__(self, settings: NetworkSettings, in_dim: int, outputs: int) -> None:
        super().__init__(settings)
        self.stem = stem(in_dim, WIDTH, nn.ReLU(), settings.dropout)
        self.pool = GatedAttentionPool(WIDTH, HIDDEN)
        self.head = nn.Linear(WIDTH, outputs)

    def aggregate(self, features: Tensor, cells: Tensor | None, label: int | None) -> Output:
        embedding, attention = self.pool(self.stem(features))
        return output(embedding, self.head(embedding), attention)


NETWORK = ABMIL
