"""The columns, charts and words of an ordinal target. Charts need matplotlib, so they are imported on use."""

from typing import TYPE_CHECKING

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.tasks.classification.presenting import ClassificationPresenting

if TYPE_CHECKING:
    pass


class OrdinalPresenting(ClassificationPresenting):
    def loss_text(self, settings: TrainSettings) -> str:
        return f"the {super().loss_text(settings)} of each cut between two grades"
