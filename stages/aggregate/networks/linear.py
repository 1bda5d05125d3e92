"""A linear model on the bag's mean feature. It is fitted in one go, with a ridge penalty: see `linear_fit`.

Its logits are the mean of the tiles' own. Attention is the softmax of each tile's largest logit, as for `max`.
"""

from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.contract import MakeHead, Output, OwnLogits, output


class Linear(OwnLogits):
    def __init__(self, in_dim: int, outputs: int = 1, make_head: MakeHead = nn.Linear) -> None:
        super().__init__()
        self.width = in_dim
        self.head = make_head(in_dim, outputs)

    def with_logits(self, features: Tensor, cells: Tensor | None, label: int | None) -> Output:
        logits = self.head(features)
        return output(features.mean(0), logits.mean(0), logits.amax(1).softmax(0))
