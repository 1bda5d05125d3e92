"""Drawing folds and validation sets that mirror the cohort, keep groups whole, and last when the cohort changes.

A hash of its name gives each group a place in a queue, one queue for each stratum, and each queue is cut into as many
equal lengths as there are folds. A patient who comes or goes therefore moves only those who stand next to a cut. A few
groups are then moved or swapped, for as long as that makes the folds more alike.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.task import Task

SIZE_WEIGHT = 1e-3  # The folds' sizes only break ties between their strata.
MOST_SWAPPED = 300  # kinds of group. With more than that, single moves balance the folds well enough.

Queue = Callable[[Sequence[str]], np.ndarray]
"""Puts sorted names in order, and returns their indices in that order."""


def lot(*words: object) -> float:
    """Return a number from 0 to 1 that depends on these words alone."""
    key = digest(*words)
    return int(key, 16) / 16 ** len(key)


def lasting_queue(seed: int, purpose: str) -> Queue:
    """Return a queue in which no two names ever change places, whoever else joins it."""
    return lambda names: np.argsort([lot(seed, purpose, name) for name in names])


def draw_folds(
    task: Task,
    samples: Sequence[Sample],
    groups: Sequence[str],
    folds: int,
    seed: int,
    fixed: Mapping[str, int] | None = None,
) -> np.ndarray:
    """Return a fold for each sample, the same one throughout a group. The `fixed` groups keep the folds given."""
    fixed = fixed or {}
    names = sorted(set(groups))
    group_of, counts = count_strata(task, samples, groups, bins=len(names) // folds)
    fold_of = _cut_queues(counts, lasting_queue(seed, "folds")(names), folds)
    movable = np.array([name not in fixed for name in names])
    fold_of[~movable] = [fixed[name] for name in names if name in fixed]
    while moves := _best_moves(counts, fold_of, movable, folds):
        for alike, fold in moves:
            fold_of[min(alike, key=lambda group: lot(seed, "move", fold, names[group]))] = fold
    return fold_of[group_of]


def draw_validation(task: Task, samples: Sequence[Sample], share: float, queue: Queue) -> np.ndarray:
    """Mark a share of each stratum's patients, at least one, but never the last to hold a stratum."""
    patients = [sample.unit for sample in samples]
    if share == 0:
        return np.zeros(len(samples), dtype=bool)
    patient_of, counts = count_strata(task, samples, patients, bins=round(share * len(set(patients))))
    holds = counts > 0
    holders = holds.sum(axis=0)
    rarest = _rarest_strata(counts)
    wanted = np.maximum(1, np.round(share * np.bincount(rarest, minlength=len(holders))))

    chosen = np.zeros(len(counts), dtype=bool)
    for patient in queue(sorted(set(patients))):
        if wanted[rarest[patient]] > 0 and holders[holds[patient]].min() > 1:
            chosen[patient] = True
            wanted[rarest[patient]] -= 1
            holders -= holds[patient]
    return chosen[patient_of]


def count_strata(
    task: Task, samples: Sequence[Sample], groups: Sequence[str], bins: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's group number, in order of name, and the samples of each group in each stratum."""
    strata = np.unique(task.outcome.strata(samples, bins), return_inverse=True)[1]
    names, group_of = np.unique(np.array(groups), return_inverse=True)
    counts = np.zeros((len(names), strata.max() + 1))
    np.add.at(counts, (group_of, strata), 1)
    return group_of, counts


def _rarest_strata(counts: np.ndarray) -> np.ndarray:
    """Return for each group the one of its strata that the fewest groups have."""
    holds = counts > 0
    return np.where(holds, holds.sum(axis=0), np.inf).argmin(axis=1)


def _cut_queues(counts: np.ndarray, order: np.ndarray, folds: int) -> np.ndarray:
    """Return each group's fold, from where its middle stands in the queue of its rarest stratum."""
    rarest = _rarest_strata(counts)
    fold_of = np.empty(len(counts), dtype=int)
    for stratum in np.unique(rarest):
        queue = order[rarest[order] == stratum]
        sizes = counts[queue].sum(axis=1)
        fold_of[queue] = (sizes.cumsum() - sizes / 2) * folds // sizes.sum()
    return fold_of


def _best_moves(
    counts: np.ndarray, fold_of: np.ndarray, movable: np.ndarray, folds: int
) -> list[tuple[np.ndarray, int]]:
    """Return the move, or else the two of a swap, that balances the folds most, or none if none helps.

    A move is the groups of which any one would do, and the fold to put it in.
    """
    if not movable.any():
        return []
    totals = counts.sum(axis=0)
    filled = np.zeros((folds, len(totals)))
    np.add.at(filled, fold_of, counts)
    now = _imbalance(filled, totals)
    least_gain = max(SIZE_WEIGHT / 10, 1e-14 * now.sum())  # Less would be rounding.
    described = np.column_stack([fold_of, counts])
    kinds = np.unique(described[movable], axis=0)
    source = kinds[:, 0].astype(int)
    load = kinds[:, 1:]

    def groups_of(kind: np.integer) -> np.ndarray:
        return np.flatnonzero(movable & (described == kinds[kind]).all(axis=1))

    def gains(target: np.ndarray, passed: np.ndarray) -> np.ndarray:
        """The gain [kinds, targets] when each kind's fold passes these counts to each target fold."""
        after = _imbalance(filled[source, None] - passed, totals) + _imbalance(filled[target] + passed, totals)
        return np.where(source[:, None] == target, 0, now[source, None] + now[target] - after).round(6)

    of_moves = gains(np.arange(folds), load[:, None])
    if of_moves.max() > least_gain:
        kind, fold = np.unravel_index(of_moves.argmax(), of_moves.shape)
        return [(groups_of(kind), int(fold))]
    if len(kinds) <= MOST_SWAPPED:
        of_swaps = gains(source, load[:, None] - load)
        if of_swaps.max() > least_gain:
            one, other = np.unravel_index(of_swaps.argmax(), of_swaps.shape)
            return [(groups_of(one), int(source[other])), (groups_of(other), int(source[one]))]
    return []


def _imbalance(filled: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return a cost for folds with these counts [..., strata]. Its sum is least where all have equal shares."""
    size = filled.sum(axis=-1)
    # A stratum in one fold alone is missing from that fold's training, which is worse than from a test.
    faults = (filled == 0).sum(axis=-1) + 10 * (filled == totals).sum(axis=-1) + 100 * (size == 0)
    return totals.sum() ** 2 * (((filled / totals) ** 2).sum(axis=-1) + faults) + SIZE_WEIGHT * size**2


def deal_patients(task: Task, samples: Sequence[Sample], folds: int, seed: int = 0) -> np.ndarray:
    """Return a fold for each sample. Patients are dealt out in order of their outcome, and stay whole."""
    _, first, owner = np.unique([sample.unit for sample in samples], return_index=True, return_inverse=True)
    strata = task.outcome.strata([samples[row] for row in first], len(first) // folds)
    order = np.lexsort((np.random.default_rng(seed).random(len(first)), strata))
    return (np.argsort(order) % folds)[owner]
