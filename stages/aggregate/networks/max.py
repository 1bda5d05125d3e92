"""Max pooling: each logit's maximum over the tiles. Attention is the softmax of each tile's largest logit."""

import torch
from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.contract import MakeHead, Output, OwnLogits, output
from wsi_pipeline.stages.aggregate.layers.pack import Pack
from wsi_pipeline.stages.aggregate.layers.pooling import stem, widened

WIDTH = 512


class MaxPooling(OwnLogits):
    width = WIDTH
    packs = True
    takes_bfloat16 = True

    def __init__(self, in_dim: int, outputs: int = 1, make_head: MakeHead = nn.Linear, *, dropout: float) -> None:
        super().__init__()
        self.stem = stem(in_dim, WIDTH, nn.ReLU(), dropout)
        self.head = make_head(WIDTH, outputs)

    def with_logits(
        self, features: Tensor, cells: Tensor | None, label: int | None, pack: Pack | None = None
    ) -> Output:
        tiles = self.stem(features)
        logits = widened(self.head(tiles))
        return output(_largest(tiles, pack), _largest(logits, pack), logits.amax(1).softmax(0))


def _largest(rows: Tensor, pack: Pack | None) -> Tensor:
    return rows.amax(0) if pack is None else torch.stack([bag.amax(0) for bag in rows.split(list(pack.sizes))])
