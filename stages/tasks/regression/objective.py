"""What models of regression minimise. The networks' loss needs torch, so it is imported on use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.objective import ObjectivePart
from wsi_pipeline.stages.tasks.regression.family import Gaussian
from wsi_pipeline.stages.tasks.regression.outcome import values_of

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.objective import Objective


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
        return Gaussian(float(values_of(training).mean()), float(values_of(training).std()) or 1.0)
