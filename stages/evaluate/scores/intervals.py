"""Intervals and tests of scores, which allow for cross-validation.

Resampling patients takes the predictions as fixed. In cross-validation they are not: each of two patients in different
folds helps to train the model that scores the other, so every chance likeness between them counts twice. Where there
is no signal, that can double a score's variance. So it is multiplied by Nadeau and Bengio's (2003) factor, which is a
little over 2. Repeating the cross-validation leaves those likenesses as they are, so several seeds' folds share each
resample and keep the factor of one seed. `benchmarks/levels.py` measures how often the results err.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from wsi_pipeline.stages.common.task.scoring import Scored, Scorer, ScoringPart
from wsi_pipeline.stages.evaluate.scores.metrics import mean_over_folds, resampled

Z = NormalDist().inv_cdf(0.975)
DRAWS = 1000
MOST_UNDEFINED = 0.2  # of the resamples of folds; beyond it, those that are left say too little
NEARLY_ONE = 1 - 1e-9


class Estimate(NamedTuple):
    """A score's mean over folds.

    Attributes:
        drawn: Its resamples, or None if those are too often undefined to go by.
        inflation: What their variance is multiplied by.
        fewest: The number of patients that limits how well it is known, such as those of the rarest class.
    """

    mean: float
    drawn: np.ndarray | None
    inflation: float
    fewest: int

    @classmethod
    def of(cls, scores: np.ndarray, inflation: float, fewest: int) -> "Estimate":
        """Take the scores that `resampled` gives."""
        means = mean_over_folds(scores)
        of_scored_folds = scores[~np.isnan(scores[:, 0]), 1:]
        drawn = None
        if of_scored_folds.size and np.isnan(of_scored_folds).mean() <= MOST_UNDEFINED:
            drawn = means[1:][~np.isnan(means[1:])].round(12)
        return cls(float(means[0]), drawn, inflation, max(fewest, 1))

    @property
    def variance(self) -> float:
        return 0.0 if self.drawn is None else self.inflation * float(self.drawn.var())

    @property
    def trials(self) -> float:
        """How many coin tosses a share is worth. No AUC is worth fewer than its rarest class has patients."""
        if self.variance < 1e-20:
            return self.fewest / self.inflation
        trials = max(self.mean * (1 - self.mean) / self.variance, 1e-9)
        if self.inflation > 1:
            return trials
        # Four cases that all happen to rank high resample alike, which hides how little they say. The second term
        # adds that doubt, and soon vanishes with more cases. The inflation of cross-validation has room for it.
        return 1 / (1 / trials + 0.5 / self.fewest**2)

    def share_interval(self) -> list[float]:
        """Return Wilson's interval, which stays wide at a perfect score."""
        pull = Z**2 / self.trials
        margin = Z * np.sqrt(self.mean * (1 - self.mean) / self.trials + pull / (4 * self.trials))
        low = (self.mean + pull / 2 - margin) / (1 + pull)
        high = (self.mean + pull / 2 + margin) / (1 + pull)
        return [float(np.clip(low, 0, self.mean)), float(np.clip(high, self.mean, 1))]

    def percentile_interval(self, limits: tuple[float, float]) -> list[float] | None:
        """Return the widened percentile interval. Resamples that all agree, as at a perfect score, give none."""
        if self.drawn is None or not np.ptp(self.drawn):
            return None
        widening = self.inflation**0.5 * self._small_sample_factor()
        ends = np.percentile(self.drawn, [2.5, 97.5])
        return (self.mean + widening * (ends - self.mean)).clip(*limits).tolist()

    def correlation_interval(self) -> list[float] | None:
        """Return an interval that is symmetric in Fisher's z."""
        if self.drawn is None or not np.ptp(self.drawn):
            return None
        centre = np.arctanh(np.clip(self.mean, -NEARLY_ONE, NEARLY_ONE))
        error = np.arctanh(self.drawn.clip(-NEARLY_ONE, NEARLY_ONE)).std() * self.inflation**0.5
        margin = Z * self._small_sample_factor() * error
        return np.tanh([centre - margin, centre + margin]).tolist()

    def _small_sample_factor(self) -> float:
        """Resamples vary less than new cohorts would, and their spread is itself only estimated."""
        from scipy.special import stdtrit

        freedom = max(self.fewest - 1, 1)
        return float(stdtrit(freedom, 0.975)) / Z * math.sqrt((freedom + 1) / freedom)


def upper_tail(z: float) -> float:
    """Return the chance that a standard normal value exceeds `z`."""
    return math.erfc(z / math.sqrt(2)) / 2


def inflation_of(folds: int) -> float:
    """Return 1 + folds × test size ÷ training size. One test set was never trained on, and needs no correction."""
    return 1 + folds / (folds - 1) if folds > 1 else 1.0


def summarise(
    scorer: Scorer, folds: Sequence[Scored], seed: int = 0, draws: int = DRAWS, inflation: float = 1.0
) -> dict[str, dict[str, Any]]:
    """Return each metric's value by fold, their mean and sample deviation, and the mean's 95% interval.

    A fold in which a metric is undefined is left out of its mean, and `patients_left_out` then counts its patients.
    """
    everyone = {patient for fold in folds for patient in fold.patients}
    summary: dict[str, dict[str, Any]] = {}
    for name, scores in resampled(scorer, folds, seed, draws).items():
        by_fold = [None if np.isnan(value) else float(value) for value in scores[:, 0]]
        values = [value for value in by_fold if value is not None]
        entry: dict[str, Any] = {"mean": None, "std": None, "folds": by_fold, "ci95": None}
        summary[name] = entry
        if not values:
            continue
        counted = [fold for fold, value in zip(folds, by_fold, strict=True) if value is not None]
        estimate = Estimate.of(scores, inflation, scorer.fewest(counted, name))
        entry |= {"mean": estimate.mean, "ci95": _interval(scorer, name, estimate)}
        if len(values) > 1:
            entry["std"] = float(np.std(values, ddof=1))
        if left_out := everyone - {patient for fold in counted for patient in fold.patients}:
            entry["patients_left_out"] = len(left_out)
    return summary


def _interval(scorer: Scorer, metric: str, estimate: Estimate) -> list[float] | None:
    if metric in scorer.shares:
        return estimate.share_interval()
    if metric in scorer.correlations:
        return estimate.correlation_interval()
    return estimate.percentile_interval(scorer.limits[metric])


def interval_cells(interval: Sequence[float] | None, prefix: str = "") -> dict[str, float | None]:
    """Return an interval as the two columns that tables give it."""
    low, high = interval or (None, None)
    return {f"{prefix}ci_low": low, f"{prefix}ci_high": high}


def above_chance(scoring: ScoringPart, folds: Sequence[Scored], inflation: float) -> float | None:
    """Return the one-sided p-value that the task's tested metric is no better than chance."""
    metric = scoring.tested
    estimate = Estimate.of(resampled(scoring, folds, 0, DRAWS)[metric], inflation, scoring.fewest(folds, metric))
    if np.isnan(estimate.mean):
        return None
    if metric in scoring.shares:
        variance = scoring.chance * (1 - scoring.chance) / estimate.trials
    elif estimate.variance > 1e-20:
        variance = estimate.variance
    else:  # Resamples that all agree say nothing. By chance, a correlation varies by one over the number of patients.
        variance = inflation / estimate.fewest
    return upper_tail((estimate.mean - scoring.chance) / variance**0.5)


def paired_difference(
    scorer: Scorer,
    a: Sequence[Scored],
    b: Sequence[Scored],
    seed: int = 0,
    draws: int = DRAWS,
    inflation: float = 1.0,
) -> dict[str, dict[str, Any]]:
    """Return the mean of `a` minus `b` over the same folds, its 95% interval and a two-sided p-value."""
    from scipy.stats import t

    if [_rows(fold) for fold in a] != [_rows(fold) for fold in b]:
        raise ValueError("A paired comparison needs the same patients and truth in each fold.")
    same_outputs = all(np.array_equal(ours.output, theirs.output) for ours, theirs in zip(a, b, strict=True))
    first = resampled(scorer, a, seed, draws)
    second = resampled(scorer, b, seed, draws)
    differences: dict[str, dict[str, Any]] = {}
    for name in first:
        estimate = Estimate.of(first[name] - second[name], inflation, scorer.fewest(a, name))
        mean = None if np.isnan(estimate.mean) else round(estimate.mean, 12)
        error = estimate.variance**0.5
        differences[name] = {"mean": mean, "ci95": None, "p": None}
        if mean is not None and error:
            freedom = max(estimate.fewest - 1, 1)
            margin = float(t.ppf(0.975, freedom)) * error
            p = float(2 * t.sf(abs(mean) / error, freedom))
            differences[name] |= {"ci95": [mean - margin, mean + margin], "p": p}
        elif mean == 0 and same_outputs:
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
