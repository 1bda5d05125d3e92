"""Max pooling: each logit's maximum over the tiles. Attention is the softmax of each tile's largest logit."""

from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.networks.contract import MakeHead, Output, OwnLogits, output
from wsi_pipeline.stages.aggregate.networks.declarations import Rate
from wsi_pipeline.stages.aggregate.networks.layers import stem

WIDTH = 512


class MaxPooling(OwnLogits):
    width = WIDTH

    def __init__(self, in_dim: int, outputs: int = 1, make_head: MakeHead = nn.Linear, *, dropout: Rate = 0.4) -> None:
        super().__init__()
        self.stem = stem(in_dim, WIDTH, nn.ReLU(), dropout)
        self.head = make_head(WIDTH, outputs)

    def with_logits(self, features: Tensor, cells: Tensor | None, label: int | None) -> Output:
        tiles = self.stem(features)
        logits = self.head(tiles)
        return output(tiles.amax(0), logits.amax(0), logits.amax(1).softmax(0))


AGGREGATOR = MaxPooling
