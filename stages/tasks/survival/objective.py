"""What models of survival minimise. The networks' loss needs torch, so it is imported on use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.objective import ObjectivePart
from wsi_pipeline.stages.tasks.survival.family import ProportionalHazards

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.objective import Objective


class SurvivalObjective(ObjectivePart):
    near_chance = 0.55

    def fit_objective(self, classes: Sequence[str], training: Sequence[Sample], settings: TrainSettings) -> "Objective":
        from wsi_pipeline.stages.tasks.survival.loss import fit_objective

        return fit_objective(training, settings)

    def objectives(self) -> "Sequence[type[Objective]]":
        from wsi_pipeline.stages.tasks.survival.loss import Cox, DiscreteSurvival

        return [DiscreteSurvival, Cox]

    def family(self) -> type[ProportionalHazards]:
        return ProportionalHazards
