"""The loss for grades: the cross-entropy of every cut between two grades, so that a far miss costs more."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.tasks.classification.loss import CrossEntropy


@dataclass(frozen=True)
class CumulativeEntropy(CrossEntropy):
    kind = "ordinal"

    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        truth = torch.tensor([self.class_index(sample) for sample in samples], device=logits.device)
        logs = logits.log_softmax(1)
        cuts = torch.arange(self.outputs - 1, device=logits.device)
        below = logs.logcumsumexp(1)[:, :-1]
        above = logs.flip(1).logcumsumexp(1).flip(1)[:, 1:]
        of_true_side = torch.where(truth[:, None] <= cuts, below, above)
        return -(of_true_side.sum(1) * logits.new_tensor(self.weights)[truth]).mean()
