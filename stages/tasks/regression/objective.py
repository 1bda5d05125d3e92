"""What models of a measurement minimise: squared error on the standardised value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.stages.aggregate.family import Family, Loss
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.objective import ObjectivePart
from wsi_pipeline.stages.tasks.regression.outcome import values_of

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.objective import Objective


@dataclass(frozen=True)
class Gaussian(Family):
    """Least squares. `centre` and `spread` are the training values' mean and standard deviation."""

    kind = "regression"
    centre: float
    spread: float

    def loss(self, samples: Sequence[Sample]) -> Loss:
        truth = self.link(values_of(samples))

        def loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
            errors = logits - truth
            return float((errors**2).sum() / 2), errors

        return loss

    def predict(self, logits: np.ndarray) -> np.ndarray:
        return logits[:, 0] * self.spread + self.centre

    def link(self, output: np.ndarray) -> np.ndarray:
        return (output[:, None] - self.centre) / self.spread


class RegressionObjective(ObjectivePart):
    near_chance = 0.05

    def fit_objective(self, classes: Sequence[str], training: Sequence[Sample], settings: TrainSettings) -> "Objective":
        from wsi_pipeline.stages.tasks.regression.loss import SquaredError

        return SquaredError.fit(training)

    def objectives(self) -> "Sequence[type[Objective]]":
        from wsi_pipeline.stages.tasks.regression.loss import SquaredError

        return [SquaredError]

    def family(self) -> type[Gaussian]:
        return Gaussian

    def fit_family(self, classes: Sequence[str], training: Sequence[Sample], balanced: bool) -> Gaussian:
        values = values_of(training)
        return Gaussian(centre=float(values.mean()), spread=float(values.std()) or 1.0)
