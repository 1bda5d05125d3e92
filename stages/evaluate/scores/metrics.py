"""Scores of held-out predictions, and their resamples over patients.

Each metric takes a matrix of weights, one row for each resample, so that a row of ones gives the plain
score and a whole bootstrap is a few array operations. NaN marks an undefined score until it leaves as None.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.scoring import Scored, Scorer, checked_rows


def patients_of(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([sample.patient for sample in samples], str)


def resampled(scorer: Scorer, folds: Sequence[Scored], seed: int, draws: int) -> dict[str, np.ndarray]:
    """Return [folds, 1 + draws] scores for each metric: the plain score, then the resamples.

    All folds share each resample, so a patient tested in many folds still counts as one patient.
    """
    folds = [checked_rows(scorer, fold) for fold in folds]
    patients = np.unique(np.concatenate([fold.patients for fold in folds]))
    counts = _times_drawn(len(patients), abs(seed), draws)
    scores = [scorer.metrics(fold, counts[:, np.searchsorted(patients, fold.patients)].astype(float)) for fold in folds]
    return {name: np.stack([fold[name] for fold in scores]) for name in scores[0]}


@lru_cache(maxsize=4)
def _times_drawn(patients: int, seed: int, draws: int) -> np.ndarray:
    """Return how often each patient is in each resample, after a first row of ones."""
    random = np.random.default_rng(seed)
    counts = np.ones((1 + draws, patients), dtype=np.uint8)
    for row in counts[1:]:
        row[:] = np.bincount(random.integers(patients, size=patients), minlength=patients)
    counts.flags.writeable = False
    return counts


def mean_over_folds(scores: np.ndarray) -> np.ndarray:
    """Average [folds, draws] scores over the folds in which they are defined."""
    return ratio(np.nansum(scores, axis=0), (~np.isnan(scores)).sum(axis=0))


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Divide, with NaN for a score that is undefined."""
    return np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom > 0)


def weighted_auc(positive: np.ndarray, output: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the AUC of `output` for telling the `positive` rows, for each row of `weights`. A tie counts half."""
    negatives = np.flatnonzero(~positive)[np.argsort(output[~positive])]
    weight_below = np.zeros((len(weights), len(negatives) + 1))
    np.cumsum(weights[:, negatives], axis=1, out=weight_below[:, 1:])
    below = np.searchsorted(output[negatives], output[positive], "left")
    not_above = np.searchsorted(output[negatives], output[positive], "right")
    wins = (weights[:, positive] * (weight_below[:, below] + weight_below[:, not_above])).sum(axis=1) / 2
    return ratio(wins, weights[:, positive].sum(axis=1) * weight_below[:, -1])
