"""The words of grades, where they differ from those of classes."""

from collections.abc import Sequence

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.task.presenting import Call
from wsi_pipeline.stages.evaluate.predictions import Predictions, Row
from wsi_pipeline.stages.tasks.classification.presenting import ClassificationPresenting


class OrdinalPresenting(ClassificationPresenting):
    def call(self, row: Row, predictions: Predictions) -> Call:
        places = {name: place for place, name in enumerate(predictions.classes)}
        call = super().call(row, predictions)
        return call._replace(truth_order=places.get(row.get("label", "")), prediction_order=places[row["prediction"]])

    def describe_target(self, labels: LabelSettings, classes: Sequence[str]) -> str:
        return f"{labels.target}: one of the grades {' < '.join(classes)}"

    def loss_text(self, settings: TrainSettings) -> str:
        return f"the {super().loss_text(settings)} of each cut between two grades"
