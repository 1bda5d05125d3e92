"""CLAM-SB (Lu et al., 2021): gated attention pooling, with a loss that separates the most and least attended tiles.

Each class owns a two-way tile classifier. The true class's learns the 8 most attended tiles as
positive and the 8 least as negative; every other class's learns the 8 most attended as negative.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.contract import MakeHead, Output, OwnLogits, output
from wsi_pipeline.stages.aggregate.layers.pooling import GatedAttentionPool, stem

WIDTH = 512
HIDDEN = 256  # of the attention
SAMPLED = 8  # tiles from each end of the attention's ranking
INSTANCE_WEIGHT = 0.3 / 0.7  # relative to the task's loss


class CLAM(OwnLogits):
    width = WIDTH

    def __init__(self, in_dim: int, outputs: int = 1, make_head: MakeHead = nn.Linear, *, dropout: float) -> None:
        super().__init__()
        self.stem = stem(in_dim, WIDTH, nn.ReLU(), dropout)
        self.pool = GatedAttentionPool(WIDTH, HIDDEN, dropout)
        self.head = make_head(WIDTH, outputs)
        self.instance_heads = nn.Linear(WIDTH, 2 * outputs)

    def with_logits(self, features: Tensor, cells: Tensor | None, label: int | None) -> Output:
        tiles = self.stem(features)
        embedding, attention = self.pool(tiles)
        loss = None if label is None or len(tiles) == 1 else self._instance_loss(tiles, attention, label)
        return output(embedding, self.head(embedding), attention, loss)

    def _instance_loss(self, tiles: Tensor, attention: Tensor, label: int) -> Tensor:
        count = min(SAMPLED, len(tiles) // 2)
        classes = self.instance_heads.out_features // 2
        ranked = attention.detach().argsort(descending=True, stable=True)
        sampled = tiles.index_select(0, torch.cat([ranked[:count], ranked[-count:]]))
        log_p = F.log_softmax(self.instance_heads(sampled).view(2, count, classes, 2), dim=3)
        # Each class's mean cross-entropy as weights on [most or least, tile, class, negative or positive].
        weights = log_p.new_zeros(2, 1, classes, 2)
        weights[0, 0, :, 0] = 1
        weights[0, 0, label, 0] = 0
        weights[0, 0, label, 1] = weights[1, 0, label, 0] = 0.5
        return (log_p * weights).sum() * (-INSTANCE_WEIGHT / (count * classes))
