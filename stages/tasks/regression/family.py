"""Least squares on the standardised value."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wsi_pipeline.stages.aggregate.family import Family, Loss
from wsi_pipeline.stages.cohort.samples import Sample


@dataclass(frozen=True)
class Gaussian(Family):
    centre: float
    spread: float

    def loss(self, samples: Sequence[Sample]) -> Loss:
        truth = self.link(np.array([sample.value for sample in samples], float))
        return lambda logits: (float(((logits - truth) ** 2).sum() / 2), logits - truth)

    def predict(self, logits: np.ndarray) -> np.ndarray:
        return logits[:, 0] * self.spread + self.centre

    def link(self, output: np.ndarray) -> np.ndarray:
        return (output[:, None] - self.centre) / self.spread
