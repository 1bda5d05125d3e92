"""The folds and validation sets as formats 1 and 2 drew them, by which their trainings are recognised and kept."""

import zlib
from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.cohort.splits.folds import Drawing
from wsi_pipeline.stages.cohort.splits.stratify import Queue, count_strata
from wsi_pipeline.stages.common.task import Task

ATTEMPTS = 20


def _random(seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(f"{seed} {purpose}".encode()))


def _shuffled_queue(seed: int, purpose: str) -> Queue:
    return lambda names: _random(seed, purpose).permutation(len(names))


def _shuffled_folds(task: Task, samples: Sequence[Sample], groups: Sequence[str], folds: int, seed: int) -> np.ndarray:
    random = _random(seed, "folds")
    group_of, counts = count_strata(task, samples, groups, bins=len(set(groups)) // folds)
    reachable = np.minimum((counts > 0).sum(axis=0), folds)

    best = np.empty(0, dtype=int)
    least_fault = (np.inf, np.inf)
    for attempt in range(ATTEMPTS):
        order = random.permutation(len(counts))
        if attempt == 0:  # large groups first leaves the small ones to even things out
            order = order[np.argsort(-counts.sum(axis=1)[order], kind="stable")]
        fold_of, filled = _deal(counts, order, folds)
        spread = (filled > 0).sum(axis=0)
        # A stratum in one fold alone is missing from that fold's training, which is worse than from a test.
        fault = (int((spread < np.minimum(reachable, 2)).sum()), int((reachable - spread).sum()))
        if fault < least_fault:
            best = fold_of
            least_fault = fault
        if fault == (0, 0):
            break
    return best[group_of]


def _deal(counts: np.ndarray, order: np.ndarray, folds: int) -> tuple[np.ndarray, np.ndarray]:
    """Give each group in turn to the fold with the least share of its strata; on a tie, to the smallest."""
    shares = counts / counts.sum(axis=0) ** 2
    filled = np.zeros((folds, counts.shape[1]))
    fold_of = np.empty(len(counts), dtype=int)
    for group in order:
        fold = np.lexsort((filled.sum(axis=1), (filled * shares[group]).sum(axis=1)))[0]
        fold_of[group] = fold
        filled[fold] += counts[group]
    return fold_of, filled


EARLIER_DRAWING = Drawing(_shuffled_folds, _shuffled_queue)
