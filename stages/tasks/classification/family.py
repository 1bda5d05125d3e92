"""Multinomial logistic regression."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wsi_pipeline.stages.aggregate.family import Family, Loss
from wsi_pipeline.stages.cohort.samples import Sample


def class_weights(classes: Sequence[str], training: Sequence[Sample], balanced: bool) -> list[float]:
    counts = np.array([sum(sample.label == name for sample in training) for name in classes])
    return (len(training) / np.count_nonzero(counts) / counts.clip(min=1)).tolist() if balanced else [1.0] * len(counts)


@dataclass(frozen=True)
class Multinomial(Family):
    classes: Sequence[str]
    weights: Sequence[float]

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def truth(self, samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's class as a row of zeros and a one, and its weight."""
        indices = [self.classes.index(sample.label) for sample in samples]
        return np.eye(self.outputs)[indices], np.array(self.weights)[indices, None]

    def loss(self, samples: Sequence[Sample]) -> Loss:
        truth, weights = self.truth(samples)

        def loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
            found = self.predict(logits)
            return float(-(weights * truth * np.log(found + 1e-300)).sum()), weights * (found - truth)

        return loss

    def predict(self, logits: np.ndarray) -> np.ndarray:
        odds = np.exp(logits - logits.max(1, keepdims=True))
        return odds / odds.sum(1, keepdims=True)

    def link(self, output: np.ndarray) -> np.ndarray:
        logs = np.log(output.clip(min=1e-12))
        return logs - logs.mean(1, keepdims=True)
