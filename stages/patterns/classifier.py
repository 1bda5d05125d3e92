"""A linear classifier of tiles. Patterns and selections are both stored as one, so a model can carry either."""

import base64
from dataclasses import dataclass
from typing import Self

import numpy as np

ROWS_AT_ONCE = 8192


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

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Return [tiles, classes] for features [tiles, width]."""
        weights = np.frombuffer(base64.b64decode(self.weights), "<f4").reshape(self.classes, -1)
        scores = np.empty((len(features), self.classes), np.float32)
        for start in range(0, len(features), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            scores[rows] = features[rows].astype(np.float32) @ weights.T
        return scores + np.array(self.bias, np.float32)

    def classify(self, features: np.ndarray) -> np.ndarray:
        """Return each tile's class, counted from 0."""
        return self.scores(features).argmax(1)
