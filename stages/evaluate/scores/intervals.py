"""Intervals and tests of scores, which allow for cross-validation.

Resampling patients takes the predictions as fixed. In cross-validation they are not: each of two patients in different
folds helps to train the model that scores the other, so every chance likeness between them counts twice. Where there
is no signal, that can double a score's variance. So it is multiplied by Nadeau and Bengio's (2003) factor, which is a
little over 2. `benchmarks/levels.py` compares that with other corrections.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from wsi_pipeline.stages.common.task.scoring import Scored, Scorer
from wsi_pipeline.stages.evaluate.scores.metrics import mean_over_folds, resampled

Z = NormalDist().inv_cdf(0.975)
MOST_UNDEFINED = 0.2  # of the resamples of folds; beyond it, those that are left say too little


class Estimate(NamedTuple):
    """A mean over folds. `drawn` are its resamples, or None if those are too often undefined to go by."""

    mean: float
    drawn: np.ndarray | None
    inflation: float

    @classmethod
    def of(cls, scores: np.ndarray, inflation: float) -> "Estimate":
        means, defined = mean_over_folds(scores), scores[~np.isnan(scores[:, 0]), 1:]
        enough = defined.size and np.isnan(defined).mean() <= MOST_UNDEFINED
        return cls(float(means[0]), means[1:][~np.isnan(means[1:])].round(12) if enough else None, inflation)

    @property
    def variance(self) -> float:
        return 0.0 if self.drawn is None else self.inflation * float(self.drawn.var())

    def percentiles(self, limits: tuple[float, float] = (0, 1)) -> list[float] | None:
        """Resamples that all agree, as at a perfect score, give no interval."""
        if self.drawn is None or (len(self.drawn) > 1 and not np.ptp(self.drawn)):
            return None
        ends = np.percentile(self.drawn, [2.5, 97.5])
        return (ends + (self.inflation**0.5 - 1) * (ends - self.mean)).clip(*limits).tolist()

    def trials(self, fewest: int) -> float:
        """Return how many coin tosses a share is worth. No AUC is worth fewer than its rarest class has patients."""
        return self.mean * (1 - self.mean) / self.variance if self.variance > 1e-20 else max(fewest, 1) / self.inflation

    def of_a_share(self, fewest: int) -> list[float] | None:
        """Wilson's interval, which stays wide at a perfect score. Fixed predictions keep the plain percentiles."""
        if self.inflation == 1 and self.drawn is not None and (self.variance > 1e-20 or len(self.drawn) == 1):
            return self.percentiles()
        pull = Z**2 / (trials := max(self.trials(fewest), 1e-9))
        margin = Z * np.sqrt(self.mean * (1 - self.mean) / trials + pull / (4 * trials))
        low, high = ((self.mean + pull / 2 + sign * margin) / (1 + pull) for sign in (-1, 1))
        return [float(np.clip(low, 0, self.mean)), float(np.clip(high, self.mean, 1))]


def upper_tail(z: float) -> float:
    return math.erfc(z / math.sqrt(2)) / 2


def inflation_of(folds: int) -> float:
    """Return 1 + folds × test size ÷ training size. One test set was never trained on, and needs no correction."""
    return 1 + folds / (folds - 1) if folds > 1 else 1.0


def summarise(
    task: Scorer, folds: Sequence[Scored], seed: int = 0, draws: int = 1000, inflation: float = 1.0
) -> dict[str, dict[str, Any]]:
    """Return each metric's value by fold, their mean and sample deviation, and the mean's 95% interval."""
    summary = {}
    for name, scores in resampled(task, folds, seed, draws).items():
        estimate, defined = Estimate.of(scores, inflation), scores[~np.isnan(scores[:, 0]), 0]
        interval = None
        if len(defined):
            is_share = name in task.shares
            interval = (
                estimate.of_a_share(task.fewest(folds, name)) if is_share else estimate.percentiles(task.limits[name])
            )
        summary[name] = {
            "mean": estimate.mean if len(defined) else None,
            "std": float(defined.std(ddof=1)) if len(defined) > 1 else None,
            "folds": [None if np.isnan(value) else float(value) for value in scores[:, 0]],
            "ci95": interval,
        }
    return summary


def above_chance(task: Scorer, folds: Sequence[Scored], inflation: float) -> float | None:
    """Return the one-sided p-value that the headline score is no better than chance."""
    estimate, chance = Estimate.of(resampled(task, folds, 0, 1000)[task.headline], inflation), task.chance
    variance = estimate.variance
    if task.headline in task.shares and not np.isnan(estimate.mean):
        variance = chance * (1 - chance) / estimate.trials(task.fewest(folds, task.headline))
    return upper_tail((estimate.mean - chance) / variance**0.5) if variance else None


def paired_difference(
    task: Scorer,
    a: Sequence[Scored],
    b: Sequence[Scored],
    seed: int = 0,
    draws: int = 1000,
    inflation: float = 1.0,
) -> dict[str, dict[str, Any]]:
    """Return the mean of a minus b over the same folds, its 95% interval and a two-sided p-value."""
    from scipy.stats import t

    if [_rows(fold) for fold in a] != [_rows(fold) for fold in b]:
        raise ValueError("A paired comparison needs the same patients and truth in each fold.")
    first, second = (resampled(task, folds, seed, draws) for folds in (a, b))
    differences: dict[str, dict[str, Any]] = {}
    for name in first:
        estimate = Estimate.of(first[name] - second[name], inflation)
        mean, error = None if np.isnan(estimate.mean) else round(estimate.mean, 12), estimate.variance**0.5
        differences[name] = {"mean": mean, "ci95": None, "p": None}
        if mean is not None and error:
            freedom = max(task.fewest(a, name) - 1, 1)
            margin, p = float(t.ppf(0.975, freedom)) * error, float(2 * t.sf(abs(mean) / error, freedom))
            differences[name] |= {"ci95": [mean - margin, mean + margin], "p": p}
        elif mean == 0 and all(np.array_equal(x.output, y.output) for x, y in zip(a, b, strict=True)):
            differences[name] |= {"ci95": [0.0, 0.0], "p": 1.0}
    return differences


def adjusted(values: Sequence[float | None], method: str) -> list[float | None]:
    """Correct p-values for their number, by "holm" or "fdr_bh". One that is None is no test."""
    from statsmodels.stats.multitest import multipletests

    tests = [value for value in values if value is not None]
    corrected = iter(multipletests(tests, method=method)[1].tolist() if tests else ())
    return [None if value is None else next(corrected) for value in values]


def _rows(fold: Scored) -> list[tuple[str, float]]:
    return sorted(zip(np.asarray(fold.patients).tolist(), np.asarray(fold.truth).tolist(), strict=True))
