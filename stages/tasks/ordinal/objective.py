"""What models of grades minimise: the cross-entropy of every cut between two grades."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.stages.aggregate.family import Loss
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.tasks.classification.objective import ClassificationObjective, Multinomial, class_weights

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.objective import Objective


@dataclass(frozen=True)
class Cumulative(Multinomial):
    """The linear model with the loss of `CumulativeEntropy`."""

    kind = "ordinal"

    def loss(self, samples: Sequence[Sample]) -> Loss:
        truth, weights = self.truth(samples)
        cuts = self.outputs - 1
        truth_is_below = truth.cumsum(1)[:, :-1] > 0  # [samples, cuts]
        grade_is_below = np.arange(self.outputs) <= np.arange(cuts)[:, None]  # [cuts, grades]
        on_true_side = truth_is_below[:, :, None] == grade_is_below

        def loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
            chances = self.predict(logits)
            of_true_side = (on_true_side * chances[:, None]).sum(2) + 1e-300
            slopes = chances * (cuts - (on_true_side / of_true_side[:, :, None]).sum(1))
            return float(-(weights * np.log(of_true_side)).sum()), weights * slopes

        return loss


class OrdinalObjective(ClassificationObjective):
    near_chance = 0.2

    def fit_objective(self, classes: Sequence[str], training: Sequence[Sample], settings: TrainSettings) -> "Objective":
        from wsi_pipeline.stages.tasks.ordinal.loss import CumulativeEntropy

        return CumulativeEntropy(classes, class_weights(classes, training, balanced=settings.balance == "loss"))

    def objectives(self) -> "Sequence[type[Objective]]":
        from wsi_pipeline.stages.tasks.ordinal.loss import CumulativeEntropy

        return [CumulativeEntropy]

    def family(self) -> type[Multinomial]:
        return Cumulative
