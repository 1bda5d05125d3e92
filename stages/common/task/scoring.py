"""The third part of a task: its metrics, and how sure its predictions are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from wsi_pipeline.stages.common.errors import UsageError

if TYPE_CHECKING:
    from wsi_pipeline.stages.cohort.samples import Cohort, Sample
    from wsi_pipeline.stages.evaluate.predictions import Confidence, Predictions
    from wsi_pipeline.stages.evaluate.settings import EvidenceSettings


@dataclass(frozen=True)
class Scored:
    """One fold's held-out rows.

    `truth` is a class index, a value or a time; `output` is [n, classes] probabilities, [n] values or [n] risks.
    """

    patients: np.ndarray
    truth: np.ndarray
    output: np.ndarray
    events: np.ndarray | None = None


class Scorer(ABC):
    """A set of metrics over held-out rows."""

    headline: ClassVar[str]
    """The metric that models are ranked by. Higher is better."""
    headline_title: ClassVar[str]
    chance: ClassVar[float] = 0.5
    shares: ClassVar[frozenset[str]] = frozenset()
    """The metrics that are a share of patients, or of pairs of them."""
    limits: ClassVar[Mapping[str, tuple[float, float]]] = {}
    """The least and greatest value of each other metric."""
    output_ndim: ClassVar[int] = 1

    def scored(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> Scored:
        """Pair each sample's truth with its row of `output`. A scorer of rows that are paired already has no need."""
        raise NotImplementedError

    def fewest(self, folds: Sequence[Scored], metric: str) -> int:
        """Return the number of patients that limits how well a metric is known."""
        return len({patient for fold in folds for patient in fold.patients})

    def scoring_units(self, fold: Scored) -> Scored:
        """Return the rows that the metrics count, refusing any that make no sense."""
        return fold

    @abstractmethod
    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Return each metric for each row of `weights` [resamples, rows]."""


class ScoringPart(Scorer):
    """What evaluation asks of a task."""

    site_metrics: ClassVar[tuple[str, ...]]
    """The metrics that are given for each site."""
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

    def confidence_scores(self, predictions: Predictions) -> dict[str, Any] | None:
        """Return how well the confidence held on the scored rows."""
        return None


def score(task: Scorer, fold: Scored) -> dict[str, float | None]:
    """Score one fold."""
    fold = checked_rows(task, fold)
    scores = task.metrics(fold, np.ones((1, len(fold.truth))))
    return {name: _defined(values[0]) for name, values in scores.items()}


def checked_rows(task: Scorer, fold: Scored) -> Scored:
    patients = np.asarray(fold.patients, dtype=str)
    truth, output = np.asarray(fold.truth, dtype=float), np.asarray(fold.output, dtype=float)
    if (
        not len(patients)
        or truth.shape != patients.shape
        or len(output) != len(truth)
        or output.ndim != task.output_ndim
    ):
        raise ValueError(f"Cannot score {len(patients)} rows with truth {truth.shape} and output {output.shape}.")
    if not (np.isfinite(truth).all() and np.isfinite(output).all()):
        raise ValueError("Cannot score values that are not finite.")
    return task.scoring_units(Scored(patients, truth, output, fold.events))


def _defined(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
