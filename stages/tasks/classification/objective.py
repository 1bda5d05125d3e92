"""A logit a class, under cross-entropy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.objective import Objective
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample


@dataclass(frozen=True)
class CrossEntropy(Objective):
    kind = "classification"
    classes: Sequence[str]
    weights: Sequence[float]

    @classmethod
    def fit(cls, classes: Sequence[str], training: Sequence[Sample], settings: TrainSettings) -> "CrossEntropy":
        counts = np.array([sum(sample.label == name for sample in training) for name in classes])
        balanced = len(training) / np.count_nonzero(counts) / counts.clip(min=1)
        return cls(classes, balanced.tolist() if settings.balance == "loss" else [1.0] * len(counts))

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def class_index(self, sample: Sample) -> int:
        return self.classes.index(sample.label)

    def stratum(self, sample: Sample) -> object:
        return sample.label

    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        truth = torch.tensor([self.class_index(sample) for sample in samples], device=logits.device)
        return F.cross_entropy(logits, truth, logits.new_tensor(self.weights), reduction="sum") / len(samples)

    def predict(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)
