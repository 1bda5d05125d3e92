"""A linear classifier of tiles. Patterns and selections are both stored as one, so a model can carry either."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from wsi_pipeline.stages.common.digests import digest

ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class TileClassifier:
    """Gives each tile the class with the highest score, `features @ weights.T + bias`.

    Attributes:
        weights: Little-endian float32 [classes, width] in base64, so that a record can hold them.
        bias: One value for each class.
    """

    weights: str
    bias: tuple[float, ...]

    @classmethod
    def of(cls, weights: np.ndarray, bias: np.ndarray) -> Self:
        """Return the classifier with these weights [classes, width] and biases [classes]."""
        return cls(base64.b64encode(weights.astype("<f4").tobytes()).decode(), tuple(bias.tolist()))

    @property
    def classes(self) -> int:
        return len(self.bias)

    @property
    def key(self) -> str:
        return digest(self.weights, self.bias)

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Return [tiles, classes] for features [tiles, width]."""
        weights = np.frombuffer(base64.b64decode(self.weights), "<f4").reshape(self.classes, -1)
        products = np.concatenate([block @ weights.T for block in float32_blocks(features)])
        return products + np.array(self.bias, np.float32)

    def classify(self, features: np.ndarray) -> np.ndarray:
        """Return each tile's class, counted from 0."""
        return self.scores(features).argmax(1)


def float32_blocks(features: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a bag's rows a few at a time, which spares a float32 copy of all of it."""
    for start in range(0, len(features), ROWS_AT_ONCE):
        yield features[start : start + ROWS_AT_ONCE].astype(np.float32, copy=False)


def standardise(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Centre and scale float32 features in place, and return what was subtracted and what they were divided by."""
    mean = features.mean(0, dtype=np.float64).astype(np.float32)
    features -= mean
    variance = np.einsum("ij,ij->j", features, features) / len(features)
    # A channel that hardly varies is mostly noise, and must not be blown up.
    scale = np.sqrt(variance + 0.1 * variance.mean() + 1e-12)
    features /= scale
    return mean, scale
