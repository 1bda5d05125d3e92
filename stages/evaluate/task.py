"""What confidence, tables and charts ask of a task."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from wsi_pipeline.stages.aggregate.task import TrainingTask
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.cohort.task import CohortTask
from wsi_pipeline.stages.evaluate.metrics import Scored, ScoringTask, score
from wsi_pipeline.stages.evaluate.predictions import Confidence, Part, Predictions, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class EvaluationTask(CohortTask, TrainingTask, ScoringTask):
    site_metrics: ClassVar[tuple[str, ...]]
    """The metrics that are given for each site."""
    output_label: ClassVar[str]
    """What the histogram of new slides' predictions shows."""
    confidence_needs_training: ClassVar[bool] = False
    """Whether `fit_confidence` needs the outputs for the fold's own training samples."""

    def headline_score(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> float | None:
        return score(self, self.scored(classes, samples, output))[self.headline]

    @abstractmethod
    def site_dependence(self, patients: Sequence[Sample], sites: np.ndarray) -> float | None:
        """Return the p-value that the outcomes are unrelated to the numbered sites."""

    def fit_confidence(self, training: Scored | None, validation: Scored, coverage: float) -> Confidence:
        """Fit one fold's confidence. `validation` may have no rows."""
        return []

    def kept_for_new_slides(self, held_out: Sequence[Scored]) -> dict[str, Any] | None:
        """Return what a saved model must keep of its held-out predictions, in a form that fits in JSON."""
        return None

    def ensemble_confidence(
        self, folds: Sequence[Confidence], kept: Mapping[str, Any] | None, coverage: float
    ) -> Confidence:
        return [fitted for fold in folds for fitted in fold]

    def confidence_scores(self, predictions: Predictions) -> dict[str, Any] | None:
        """Return how well the confidence held on the scored rows."""
        return None

    @abstractmethod
    def truth_columns(self, sample: Sample) -> Row: ...

    @abstractmethod
    def output_columns(self, part: Part, classes: Sequence[str]) -> list[Row]: ...

    def extra_tables(self, predictions: Predictions) -> dict[str, list[Row]]:
        """Return any tables that go beside the predictions, by name."""
        return {}

    @abstractmethod
    def charts(self, predictions: Predictions) -> "list[Figure]":
        """Draw the scored rows, of which there are some."""

    def comparison_charts(self, models: Mapping[str, Sequence[Scored]], classes: Sequence[str]) -> "list[Figure]":
        return []
