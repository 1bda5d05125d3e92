"""The permutation test of `linear`: how often would it score as well if the slides were dealt out at random?

A shuffle gives each patient another patient's features. Outcomes and folds stay as they are, so the test holds for any
folds: stratified, overlapping or repeated. Every fold is then fitted and scored again.

`linear`'s own fit is too slow to repeat a thousand times, so the test fits its least-squares form, to the real cohort
just as to the shuffled ones, which keeps it exact. With X the features and y the targets, a fold's weights are

    (XᵀX + λI)⁻¹ X[train]ᵀ y[train]

XᵀX holds no label. It is taken over all patients, and is then the same for every fold and shuffle, so that a fit is one
matrix product. The fits under several penalties λ are averaged, as choosing among them costs power. A fold's score is
the covariance of its predictions with its test patients' targets, which finds more than an AUC or a C-index does.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from wsi_pipeline.stages.aggregate.bags import centre_and_gain
from wsi_pipeline.stages.cohort.samples import Cohort, Split
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.scores.intervals import above_chance

PENALTIES = np.array([10, 1, 0.1, 0.01])  # as multiples of the features' total variance, for each sample
SHUFFLES = 999
BLOCK = 111  # shuffles that are fitted at once
ENOUGH = 60  # shuffles that score as well as the real cohort. After that many, p is known well enough to be large.
SIGNIFICANT = 0.05
TIE = 1e-9


def linear_p(
    task: Task,
    cohort: Cohort,
    splits: Sequence[Split],
    means: np.ndarray,
    tested: Sequence[Scored],
    inflation: float,
    standardise: bool = True,
) -> float | None:
    """Return the one-sided p-value that a cross-validated `linear` does no better than chance.

    Shuffles cannot measure a p below 1 in 1,000, and a screen of many targets needs that. So where they find a signal,
    and the corrected test of the model's own scores gives less than that, its p is taken.

    Args:
        task: The kind of outcome.
        cohort: The samples.
        splits: The folds, of every seed.
        means: Each sample's mean feature.
        tested: The model's own predictions for each fold's test samples.
        inflation: What the corrected test multiplies the variance by.
        standardise: Whether the model scales each feature.
    """
    scoring = task.scoring
    corrected = above_chance(scoring, tested, inflation)
    if corrected is None or corrected >= 0.5:  # A model that scores no better than chance has shown nothing.
        return corrected
    for p in shuffled_p_values(task, cohort, splits, means, standardise):
        if p <= SIGNIFICANT and corrected < 1 / (SHUFFLES + 1):
            return corrected
    return p


def shuffled_p_values(
    task: Task, cohort: Cohort, splits: Sequence[Split], means: np.ndarray, standardise: bool = True
) -> Iterator[float]:
    """Yield the permutation test's p-value after each block of shuffles. The last one is its result."""
    cases = _cases(task, cohort, splits)
    centre, gain = centre_and_gain(means, within=np.zeros_like(means))
    rows = (means - centre) * (gain if standardise else 1)
    components = _shrunk_components(np.array([rows[case].mean(0) for case in cases], np.float64))
    targets = _targets(task, cohort, cases, splits)
    alike = _alike_patients([cohort.samples[case[0]].unit for case in cases])

    (observed,) = _refitted_scores(components, targets, np.arange(len(cases))[None])
    random = np.random.default_rng(0)
    as_good = 0
    for done in range(BLOCK, SHUFFLES + 1, BLOCK):
        scores = _refitted_scores(components, targets, _shuffles(alike, random))
        as_good += int((scores >= observed - TIE).sum())
        yield (as_good + 1) / (done + 1)
        if as_good >= ENOUGH:
            return


def _cases(task: Task, cohort: Cohort, splits: Sequence[Split]) -> list[list[int]]:
    """Group a patient's samples that have one outcome and are never parted by a fold. Each group counts once."""
    sides = [(set(split.train + split.validation), set(split.test)) for split in splits]
    cases = defaultdict(list)
    for index, sample in enumerate(cohort.samples):
        outcome = tuple(getattr(sample, field) for field in task.outcome.fields)
        roles = tuple((index in training, index in test) for training, test in sides)
        cases[sample.unit, outcome, roles].append(index)
    return list(cases.values())


def _shrunk_components(rows: np.ndarray) -> np.ndarray:
    """Return C [cases, components], for which C Cᵀ is the mean of X (XᵀX + λI)⁻¹ Xᵀ over the penalties."""
    left, singular, _ = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    variances = singular**2 + 1e-30
    kept = variances / (variances + PENALTIES[:, None] * variances.sum())
    evenly = kept / np.linalg.norm(kept, axis=1, keepdims=True)  # A lighter penalty gives larger outputs.
    return left * np.sqrt(evenly.mean(0))


def _targets(task: Task, cohort: Cohort, cases: list[list[int]], splits: Sequence[Split]) -> np.ndarray:
    """Return [folds, 2, columns, cases]: the centred targets of each fold's training and test cases, and else 0."""
    firsts = [case[0] for case in cases]
    columns = task.scoring.least_squares_targets(cohort.classes, [cohort.samples[index] for index in firsts])
    spread = columns.std(axis=1, keepdims=True)
    columns = columns / np.where(spread > 0, spread, 1)
    targets = np.zeros((len(splits), 2, *columns.shape))
    for fold, split in enumerate(splits):
        for side, indices in enumerate((split.train + split.validation, split.test)):
            own = np.isin(firsts, indices)
            targets[fold, side][:, own] = columns[:, own] - columns[:, own].mean(axis=1, keepdims=True)
    return targets


def _refitted_scores(components: np.ndarray, targets: np.ndarray, shuffles: np.ndarray) -> np.ndarray:
    """Return the sum of the folds' scores for each of the `shuffles`, which give every row of features a case."""
    scores = np.zeros(len(shuffles))
    for training, test in targets:
        weights = training[:, shuffles] @ components  # [columns, shuffles, components]
        scores += (weights * (test[:, shuffles] @ components)).sum(axis=(0, 2))
    return scores


def _alike_patients(patients: Sequence[str]) -> list[np.ndarray]:
    """Return the cases' numbers as a table [patients, cases] for each number of cases that a patient has."""
    cases_of = defaultdict(list)
    for case, patient in enumerate(patients):
        cases_of[patient].append(case)
    sizes = sorted(set(map(len, cases_of.values())))
    return [np.array([cases for cases in cases_of.values() if len(cases) == size]) for size in sizes]


def _shuffles(alike: Sequence[np.ndarray], random: np.random.Generator) -> np.ndarray:
    """Return [BLOCK, cases] shuffles. Patients swap with those who have as many cases, and those change order."""
    shuffles = np.empty((BLOCK, sum(table.size for table in alike)), int)
    for table in alike:
        donors = random.permuted(np.tile(np.arange(len(table)), (BLOCK, 1)), axis=1)
        shuffles[:, table] = random.permuted(table[donors], axis=2)
    return shuffles
