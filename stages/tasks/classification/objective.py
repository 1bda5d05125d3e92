"""What models of classification minimise. The networks' loss needs torch, so it is imported on use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.objective import ObjectivePart
from wsi_pipeline.stages.tasks.classification.family import Multinomial, class_weights

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.objective import Objective


class ClassificationObjective(ObjectivePart):
    near_chance = 0.65

    def fit_objective(self, classes: Sequence[str], training: Sequence[Sample], settings: TrainSettings) -> "Objective":
        from wsi_pipeline.stages.tasks.classification.loss import CrossEntropy

        return CrossEntropy.fit(classes, training, settings)

    def objectives(self) -> "Sequence[type[Objective]]":
        from wsi_pipeline.stages.tasks.classification.loss import CrossEntropy

        return [CrossEntropy]

    def family(self) -> type[Multinomial]:
        return Multinomial

    def fit_family(self, classes: Sequence[str], training: Sequence[Sample], balanced: bool) -> Multinomial:
        return self.family()(list(classes), class_weights(classes, training, balanced))
