"""A task as a generalised linear model, in NumPy: what `linear` and the models of covariates are fitted with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample

Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""From logits [samples, outputs] to the summed loss and its gradient."""


@dataclass(frozen=True)
class Family(ABC):
    """The likelihood of a task's outcome, given logits. Its fields fit in JSON, and are saved with a model.

    Attributes:
        kind: The name of the `Objective` that has the same fields, and makes the same outputs of the logits.
    """

    kind: ClassVar[str]

    @property
    def outputs(self) -> int:
        return 1

    @abstractmethod
    def loss(self, samples: Sequence[Sample]) -> Loss:
        """Return the loss of these samples as a function of their logits."""

    def predict(self, logits: np.ndarray) -> np.ndarray:
        """Return outputs in the form in which a model of the task gives them."""
        return logits[:, 0]

    def link(self, output: np.ndarray) -> np.ndarray:
        """Undo `predict`."""
        return output[:, None]
