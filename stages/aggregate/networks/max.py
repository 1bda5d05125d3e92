"""Max pooling: each logit's maximum over the tiles. Attention is the softmax of each tile's largest logit."""

from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.networks.base import Aggregator, Output, output
from wsi_pipeline.stages.aggregate.networks.layers import stem
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings

WIDTH = 512


class MaxPooling(Aggregator):
    def __init__(self, settings: NetworkSettings, in_dim: int, outputs: int) -> None:
        super().__init__(settings)
        self.stem = stem(in_dim, WIDTH, nn.ReLU(), settings.dropout)
        self.head = nn.Linear(WIDTH, outputs)

    def aggregate(self, features: Tensor, cells: Tensor | None, label: int | None) -> Output:
        tiles = self.stem(features)
        logits = self.head(tiles)
        return output(tiles.amax(0), logits.amax(0), logits.amax(1).softmax(0))


NETWORK = MaxPooling
