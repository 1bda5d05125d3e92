"""Scores of held-out predictions, with bootstrap intervals over patients.

Each metric takes a matrix of weights, one row for each resample, so that a row of ones gives the plain
score and a whole bootstrap is a few array operations. NaN marks an undefined score until it leaves as None.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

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
    output_ndim: ClassVar[int] = 1

    @abstractmethod
    def scored(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> Scored:
        """Pair each sample's truth with its row of `output`."""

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


def summarise(
    task: ScoringTask, folds: Sequence[Scored], seed: int = 0, draws: int = 1000
) -> dict[str, dict[str, Any]]:
    """Return each metric's value by fold, their mean and sample deviation, and the mean's 95% interval."""
    summary = {}
    for name, scores in _resampled(task, folds, seed, draws).items():
        means = _mean_over_folds(scores)
        defined = scores[~np.isnan(scores[:, 0]), 0]
        summary[name] = {
            "mean": _defined(means[0]),
            "std": float(defined.std(ddof=1)) if len(defined) > 1 else None,
            "folds": [_defined(value) for value in scores[:, 0]],
            "ci95": _interval(means[1:]),
        }
    return summary


def paired_difference(
    task: ScoringTask, a: Sequence[Scored], b: Sequence[Scored], seed: int = 0, draws: int = 1000
) -> dict[str, dict[str, Any]]:
    """Return the mean of a minus b over the same folds, its 95% interval and a two-sided bootstrap p-value."""
    if [_rows(fold) for fold in a] != [_rows(fold) for fold in b]:
        raise ValueError("A paired comparison needs the same patients and truth in each fold.")
    first, second = (_resampled(task, folds, seed, draws) for folds in (a, b))
    differences = {}
    for name in first:
        means = _mean_over_folds(first[name] - second[name])
        drawn = means[1:][~np.isnan(means[1:])].round(12)  # rounding error must not give a tie a sign
        tail = int(min((drawn <= 0).sum(), (drawn >= 0).sum()))
        differences[name] = {
            "mean": _defined(means[0]),
            "ci95": _interval(drawn),
            "p": min(1.0, 2 * (tail + 1) / (len(drawn) + 1)) if len(drawn) else None,
        }
    return differences


def _rows(fold: Scored) -> list[tuple[str, float]]:
    return sorted(zip(np.asarray(fold.patients).tolist(), np.asarray(fold.truth).tolist(), strict=True))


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


def _resampled(task: ScoringTask, folds: Sequence[Scored], seed: int, draws: int) -> dict[str, np.ndarray]:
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


def _mean_over_folds(scores: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(scores, axis=0), (~np.isnan(scores)).sum(axis=0))


def _interval(values: np.ndarray) -> list[float] | None:
    values = values[~np.isnan(values)]
    return np.percentile(values, [2.5, 97.5]).tolist() if len(values) else None


def _defined(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Divide, with NaN for a score that is undefined."""
    return np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom > 0)
