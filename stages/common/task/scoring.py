"""The third part of a task: its metrics, and how sure its predictions are.

A *calibration* is fitted on outputs for patients whom the model was not trained on. It holds parameters and coarse
quantiles but no patient's row, so it can be shared. `confidence_at` turns it into the *confidence* for one coverage,
operating point or list of horizons.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from wsi_pipeline.stages.common.errors import UsageError

if TYPE_CHECKING:
    from wsi_pipeline.stages.cohort.samples import Cohort, Sample
    from wsi_pipeline.stages.evaluate.predictions import Calibration, Confidence, Part, Predictions
    from wsi_pipeline.stages.evaluate.settings import EvidenceSettings


@dataclass(frozen=True)
class Scored:
    """Held-out rows with their truth.

    Attributes:
        patients: Each row's patient.
        truth: A class index, a value or a time.
        output: Probabilities [rows, classes], values [rows] or risks [rows].
        events: For survival, whether the time is that of an event.
        calls: For classes, the index of the predicted one. Without it, the prediction is taken from `output`.
    """

    patients: np.ndarray
    truth: np.ndarray
    output: np.ndarray
    events: np.ndarray | None = None
    calls: np.ndarray | None = None

    @classmethod
    def pooled(cls, folds: Sequence[Scored]) -> Scored:
        """Join several folds' rows."""
        filled = [name for name, column in vars(folds[0]).items() if column is not None]
        return cls(**{name: np.concatenate([getattr(fold, name) for fold in folds]) for name in filled})

    def take(self, rows: np.ndarray) -> Scored:
        """Return some of the rows, chosen by index or by mask."""
        return Scored(**{name: column[rows] for name, column in vars(self).items() if column is not None})

    def one_row_a_patient(self) -> Scored:
        """Keep each patient's first row. Two slides of one patient are not two independent draws."""
        return self.take(np.unique(self.patients, return_index=True)[1])


class Scorer(ABC):
    """A set of metrics over held-out rows."""

    shares: ClassVar[frozenset[str]] = frozenset()
    """The metrics that are a share of patients, or of pairs of them."""
    limits: ClassVar[Mapping[str, tuple[float, float]]] = {}
    """The least and greatest value of each other metric."""
    correlations: ClassVar[frozenset[str]] = frozenset()
    """The metrics that are correlations."""
    output_ndim: ClassVar[int] = 1

    @abstractmethod
    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Return each metric for each row of `weights` [resamples, rows]. An undefined score is NaN."""

    def fewest(self, folds: Sequence[Scored], metric: str) -> int:
        """Return the number of patients that limits how well a metric is known."""
        return len({patient for fold in folds for patient in fold.patients})

    def scoring_units(self, fold: Scored) -> Scored:
        """Return the rows that the metrics count, refusing any that make no sense."""
        return fold


class ExtraRows(NamedTuple):
    """Rows to score at an operating point or a horizon. `suffix` follows the names of the scorer's metrics."""

    scorer: Scorer
    folds: list[Scored]
    suffix: str = ""


class ScoringPart(Scorer):
    """What evaluation asks of a task."""

    headline: ClassVar[str]
    """The metric that models are ranked by. Higher is better."""
    headline_title: ClassVar[str]
    chance: ClassVar[float] = 0.5
    """The score of a guess, for the headline and for the tested metric."""
    site_metrics: ClassVar[tuple[str, ...]]
    """The metrics that are given for each site or subgroup."""
    outputs_are_relative: ClassVar[bool] = False
    """Whether an output means something only beside the same model's outputs for its training patients."""
    effect_name: ClassVar[str]
    effect_is_ratio: ClassVar[bool] = True

    # Scores

    @property
    def tested(self) -> str:
        """The metric that is tested against chance."""
        return self.headline

    @abstractmethod
    def scored(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> Scored:
        """Pair each sample's truth with its row of a model's `output`."""

    def calibrated(self, rows: Scored, confidence: Confidence) -> Scored:
        """Return the rows with the predictions that are reported, where the confidence has a say in those."""
        return rows

    def headline_score(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> float | None:
        """Return the score that validation follows."""
        return score(self, self.scored(classes, samples, output))[self.headline]

    def extra_rows(self, predictions: Predictions) -> dict[str, ExtraRows]:
        """Return what `extra_metrics` scores, under a few words such as "time 36"."""
        return {}

    def extra_metrics(self, predictions: Predictions) -> dict[str, Any]:
        """Return the metrics at the parts' operating point or horizons."""
        return {}

    def confidence_scores(self, predictions: Predictions) -> dict[str, Any] | None:
        """Return how well the confidence held on the scored rows."""
        return None

    @abstractmethod
    def calibration_scores(self, predictions: Predictions) -> dict[str, float | None]:
        """Return the figures that a calibration changes, over all parts together."""

    @abstractmethod
    def site_dependence(self, patients: Sequence[Sample], sites: np.ndarray) -> float | None:
        """Return the p-value that the outcomes are unrelated to the numbered sites."""

    @abstractmethod
    def least_squares_targets(self, classes: Sequence[str], samples: Sequence[Sample]) -> np.ndarray:
        """Return the outcomes as the numbers [columns, samples] that the permutation test fits its models to."""

    # Calibration

    def check_flags(self, evidence: EvidenceSettings, classes: Sequence[str]) -> None:
        """Refuse what this task cannot give."""
        if evidence.horizons:
            raise UsageError("--horizons is for survival. Leave it out, or give --time.")
        if evidence.positive or evidence.sensitivity or evidence.specificity:
            raise UsageError("--positive, --sensitivity and --specificity are for classes. Leave them out.")

    def check_evidence(self, evidence: EvidenceSettings, cohort: Cohort) -> None:
        """Refuse, before any training, what this task or this cohort cannot give."""
        self.check_flags(evidence, cohort.classes)

    def threshold_shortage(
        self, samples: Sequence[Sample], classes: Sequence[str], evidence: EvidenceSettings
    ) -> str | None:
        """Say why these samples are too few to set the operating point on, if they are."""
        return None

    def local_shortage(self, samples: Sequence[Sample], classes: Sequence[str]) -> str | None:
        """Say which cases these samples have too few of to calibrate a saved model again, if any."""
        return None

    def fit_calibration(
        self, held_out: Scored, training: Scored | None, evidence: EvidenceSettings, spare: int = 0
    ) -> Calibration:
        """Fit one model's calibration.

        Args:
            held_out: Outputs for patients whom it was not trained on. There may be none.
            training: Its outputs for its own training patients, if `outputs_are_relative`.
            evidence: What is asked for now, which the calibration must give exactly.
            spare: A margin for prediction sets, in patients.
        """
        return []

    def ensemble_calibration(
        self, calibrations: Sequence[Calibration], held_out: Scored, evidence: EvidenceSettings
    ) -> Calibration:
        """Return the calibration of the folds' mean, from their own `calibrations` or all of their test rows."""
        return [fitted for calibration in calibrations for fitted in calibration]

    @abstractmethod
    def local_calibration(self, rows: Scored, fold_outputs: np.ndarray, evidence: EvidenceSettings) -> Calibration:
        """Fit an ensemble's calibration on new patients. `rows` has the mean of `fold_outputs` [folds, rows, ...]."""

    def confidence_at(self, calibration: Calibration, evidence: EvidenceSettings) -> Confidence:
        """Return the confidence at the coverage that is asked for."""
        return calibration

    def extras_at(self, calibration: Calibration, classes: Sequence[str], evidence: EvidenceSettings) -> dict[str, Any]:
        """Return a part's `extras`. Refuse an operating point or a horizon that the calibration cannot support."""
        return {}

    # Adjusted effects

    def contrasts(self, part: Part, classes: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the part's output as one score a sample, for each regression that `regress` knows by that name."""
        return {"": part.output}

    @abstractmethod
    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return unpenalised coefficients and their standard errors, those of the design's columns first."""


def score(scorer: Scorer, fold: Scored) -> dict[str, float | None]:
    """Return each metric of one fold, or None where it is undefined."""
    fold = checked_rows(scorer, fold)
    scores = scorer.metrics(fold, np.ones((1, len(fold.truth))))
    return {name: None if np.isnan(values[0]) else float(values[0]) for name, values in scores.items()}


def checked_rows(scorer: Scorer, fold: Scored) -> Scored:
    """Return the rows that a scorer counts. Rows of the wrong shape, or that are not finite, are an error."""
    patients = np.asarray(fold.patients, dtype=str)
    truth = np.asarray(fold.truth, dtype=float)
    output = np.asarray(fold.output, dtype=float)
    rows_agree = len(patients) > 0 and truth.shape == patients.shape and len(output) == len(truth)
    if not rows_agree or output.ndim != scorer.output_ndim:
        raise ValueError(f"Cannot score {len(patients)} rows with truth {truth.shape} and output {output.shape}.")
    if not (np.isfinite(truth).all() and np.isfinite(output).all()):
        raise ValueError("Cannot score values that are not finite.")
    return scorer.scoring_units(Scored(patients, truth, output, fold.events, fold.calls))
