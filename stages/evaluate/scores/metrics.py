"""Scores of held-out predictions, and their resamples over patients.

Each metric takes a matrix of weights, one row for each resample, so that a row of ones gives the plain
score and a whole bootstrap is a few array operations. NaN marks an undefined score until it leaves as None.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample


@dataclass(frozen=True)
class Scored:
    """One fold's held-out rows.

    `truth` is a class index, a value or a time; `output` is [n, classes] probabilities, [n] values or [n] risks.
    """

    patients: np.ndarray
    truth: np.ndarray
    output: np.ndarray
    events: np.ndarray | None = None


class ScoringTask(ABC):
    """What scoring asks of a task."""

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


def patients_of(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([sample.patient for sample in samples])


def score(task: ScoringTask, fold: Scored) -> dict[str, float | None]:
    """Score one fold."""
    fold = _prepared(task, fold)
    scores = task.metrics(fold, np.ones((1, len(fold.truth))))
    return {name: _defined(values[0]) for name, values in scores.items()}


def _prepared(task: ScoringTask, fold: Scored) -> Scored:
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


def resampled(task: ScoringTask, folds: Sequence[Scored], seed: int, draws: int) -> dict[str, np.ndarray]:
    """Return [folds, 1 + draws] scores for each metric: the plain score, then the resamples.

    All folds share each resample, so a patient tested in many folds still counts as one patient.
    """
    folds = [_prepared(task, fold) for fold in folds]
    patients = np.unique(np.concatenate([fold.patients for fold in folds]))
    random = np.random.default_rng(abs(seed))
    counts = np.ones((1 + draws, len(patients)), dtype=np.uint8)
    for row in counts[1:]:
        row[:] = np.bincount(random.integers(len(patients), size=len(patients)), minlength=len(patients))
    scores = [task.metrics(fold, counts[:, np.searchsorted(patients, fold.patients)].astype(float)) for fold in folds]
    return {name: np.stack([fold[name] for fold in scores]) for name in scores[0]}


def mean_over_folds(scores: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(scores, axis=0), (~np.isnan(scores)).sum(axis=0))


def _defined(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Divide, with NaN for a score that is undefined."""
    return np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom > 0)


def weighted_auc(positive: np.ndarray, output: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = np.flatnonzero(~positive)[np.argsort(output[~positive])]
    negatives_below = np.zeros((len(weights), len(order) + 1))
    np.cumsum(weights[:, order], axis=1, out=negatives_below[:, 1:])
    below, not_above = (np.searchsorted(output[order], output[positive], side) for side in ("left", "right"))
    wins = (weights[:, positive] * (negatives_below[:, below] + negatives_below[:, not_above])).sum(axis=1) / 2
    return ratio(wins, weights[:, positive].sum(axis=1) * negatives_below[:, -1])
