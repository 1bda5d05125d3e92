"""The loss for a measurement: the squared error of its standardised value."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.objective import Objective
from wsi_pipeline.stages.cohort.samples import Sample


@dataclass(frozen=True)
class SquaredError(Objective):
    kind = "regression"
    centre: float
    spread: float

    @classmethod
    def fit(cls, training: Sequence[Sample]) -> "SquaredError":
        values = np.array([sample.value for sample in training], float)
        return cls(float(values.mean()), float(values.std()) or 1.0)

    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        values = torch.tensor([sample.value for sample in samples], dtype=torch.float64)
        return F.mse_loss(logits[:, 0], ((values - self.centre) / self.spread).to(logits))

    def groups(self, samples: Sequence[Sample]) -> list[int | None]:
        return [int((sample.value or 0) > self.centre) for sample in samples]

    def predict(self, logits: Tensor) -> Tensor:
        return logits[:, 0].double() * self.spread + self.centre
