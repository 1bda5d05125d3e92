"""The loss for classes: one logit for each class, under cross-entropy."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.objective import Objective
from wsi_pipeline.stages.cohort.samples import Sample


@dataclass(frozen=True)
class CrossEntropy(Objective):
    kind = "classification"
    classes: Sequence[str]
    weights: Sequence[float]

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def class_index(self, sample: Sample) -> int:
        return self.classes.index(sample.label)

    def weight(self, sample: Sample) -> float:
        return self.weights[self.class_index(sample)]

    def stratum(self, sample: Sample) -> object:
        return sample.label

    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        truth = torch.tensor([self.class_index(sample) for sample in samples], device=logits.device)
        return F.cross_entropy(logits, truth, logits.new_tensor(self.weights), reduction="sum") / len(samples)

    def predict(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)
