"""What models of an ordinal target minimise. The networks' loss needs torch, so it is imported on use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.stages.aggregate.family import Loss
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.tasks.classification.family import Multinomial
from wsi_pipeline.stages.tasks.classification.objective import ClassificationObjective

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.objective import Objective


@dataclass(frozen=True)
class Cumulative(Multinomial):
    def loss(self, samples: Sequence[Sample]) -> Loss:
        truth, weights = self.truth(samples)
        at_most = truth.cumsum(1)[:, :-1] > 0

        def loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
            found = self.predict(logits)
            right = np.where(at_most, found.cumsum(1)[:, :-1], found[:, ::-1].cumsum(1)[:, -2::-1]) + 1e-300
            sides = at_most[:, :, None] == (np.arange(self.outputs) <= np.arange(self.outputs - 1)[:, None])
            slopes = found * (self.outputs - 1 - (sides / right[:, :, None]).sum(1))
            return float(-(weights * np.log(right)).sum()), weights * slopes

        return loss


class OrdinalObjective(ClassificationObjective):
    near_chance = 0.2

    def fit_objective(self, classes: Sequence[str], training: Sequence[Sample], settings: TrainSettings) -> "Objective":
        from wsi_pipeline.stages.tasks.ordinal.loss import CumulativeEntropy

        return CumulativeEntropy.fit(classes, training, settings)

    def objectives(self) -> "Sequence[type[Objective]]":
        from wsi_pipeline.stages.tasks.ordinal.loss import CumulativeEntropy

        return [CumulativeEntropy]

    def family(self) -> type[Multinomial]:
        return Cumulative
