"""What confidence, tables and charts ask of a task."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from wsi_pipeline.stages.aggregate.task import TrainingTask
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.evaluate.predictions import Confidence, Part, Predictions, Row
from wsi_pipeline.stages.evaluate.scores.metrics import Scored, ScoringTask, score
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings

if TYPE_CHECKING:
    from wsi_pipeline.stages.evaluate.drawing import Chart


class EvaluationTask(TrainingTask, ScoringTask):
    site_metrics: ClassVar[tuple[str, ...]]
    """The metrics that are given for each site."""
    output_label: ClassVar[str]
    """What the histogram of new slides' predictions shows."""
    confidence_needs_training: ClassVar[bool] = False
    """Whether `fit_confidence` needs the outputs for the fold's own training samples."""

    effect_name: ClassVar[str]
    effect_is_ratio: ClassVar[bool] = True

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

    def check_evidence(self, evidence: EvidenceSettings, cohort: Cohort) -> None:
        """Refuse, before any training, what this task cannot give."""
        if evidence.horizons:
            raise UsageError("--horizons is for survival. Leave it out, or give --time.")
        if evidence.positive or evidence.sensitivity or evidence.specificity:
            raise UsageError("--positive, --sensitivity and --specificity are for classes. Leave them out.")

    def fit_extras(self, held_out: Scored | None, classes: Sequence[str], evidence: EvidenceSettings) -> dict[str, Any]:
        """Return a part's `extras`, fitted on patients that the part does not hold."""
        return {}

    def kept_rows(self, kept: Mapping[str, Any] | None) -> Scored | None:
        """Undo `kept_for_new_slides`."""
        return None

    def extra_metrics(self, predictions: Predictions) -> dict[str, Any]:
        """Return the metrics that the parts' `extras` ask for."""
        return {}

    def contrasts(self, output: np.ndarray, classes: Sequence[str], extras: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the output as one score a sample, for each regression that `regress` knows by that name."""
        return {"": output}

    @abstractmethod
    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return unpenalised coefficients and their standard errors, those of the design's columns first."""

    @abstractmethod
    def raw_columns(self, output: np.ndarray, classes: Sequence[str]) -> list[Row]:
        """Return an output as columns, with nothing that was fitted to it."""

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
    def charts(self, predictions: Predictions) -> "list[Chart]":
        """Draw the scored rows, of which there are some."""

    def comparison_charts(self, models: Mapping[str, Sequence[Scored]], classes: Sequence[str]) -> "list[Chart]":
        return []
