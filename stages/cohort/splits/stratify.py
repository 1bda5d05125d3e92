"""Drawing folds and validation sets that mirror the cohort and keep groups whole."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task import Task

ATTEMPTS = 20


def draw_folds(
    task: Task, samples: Sequence[Sample], groups: Sequence[str], folds: int, random: np.random.Generator
) -> np.ndarray:
    """Return a fold for each sample, the same one throughout a group."""
    strata = _strata(task, samples, bins=len(set(groups)) // folds)
    group_of, counts = _count(groups, strata)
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


def draw_validation(task: Task, samples: Sequence[Sample], share: float, random: np.random.Generator) -> np.ndarray:
    """Mark a share of each stratum's patients, at least one, but never the last to hold a stratum."""
    patients = [sample.unit for sample in samples]
    if share == 0:
        return np.zeros(len(samples), dtype=bool)
    strata = _strata(task, samples, bins=round(share * len(set(patients))))
    patient_of, counts = _count(patients, strata)
    holds = counts > 0
    holders = holds.sum(axis=0)
    rarest = np.where(holds, holders, np.inf).argmin(axis=1)
    wanted = np.maximum(1, np.round(share * np.bincount(rarest, minlength=len(holders))))

    chosen = np.zeros(len(counts), dtype=bool)
    for patient in random.permutation(len(counts)):
        if wanted[rarest[patient]] > 0 and holders[holds[patient]].min() > 1:
            chosen[patient] = True
            wanted[rarest[patient]] -= 1
            holders -= holds[patient]
    return chosen[patient_of]


def _strata(task: Task, samples: Sequence[Sample], bins: int) -> np.ndarray:
    """Number the task's strata among these samples alone."""
    return np.unique(task.outcome.strata(samples, bins), return_inverse=True)[1]


def _count(groups: Sequence[str], strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's group number, and the samples of each group in each stratum."""
    names, group_of = np.unique(np.array(groups), return_inverse=True)
    counts = np.zeros((len(names), strata.max() + 1))
    np.add.at(counts, (group_of, strata), 1)
    return group_of, counts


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


def deal_patients(task: Task, samples: Sequence[Sample], folds: int, seed: int = 0) -> np.ndarray:
    """Return a fold for each sample. Patients are dealt out in order of their outcome, and stay whole."""
    _, first, owner = np.unique([sample.unit for sample in samples], return_index=True, return_inverse=True)
    strata = task.outcome.strata([samples[row] for row in first], len(first) // folds)
    order = np.lexsort((np.random.default_rng(seed).random(len(first)), strata))
    return (np.argsort(order) % folds)[owner]
