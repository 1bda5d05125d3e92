"""Folds that are trained on only a share of their patients, for a learning curve."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wsi_pipeline.stages.cohort.samples import Cohort, Split
from wsi_pipeline.stages.cohort.splits.stratify import count_strata, lasting_queue
from wsi_pipeline.stages.common.task import Task

VALUE_BINS = 2  # A measurement's strata are its lower and its upper half.
FEWEST_TRAINING = 2  # patients of each stratum, so that inner folds can hold one of them out
FEWEST_VALIDATION = 1


def thinned(task: Task, cohort: Cohort, split: Split, share: float, seed: int) -> Split:
    """Return a fold with the same test patients, and a share of its training and of its validation patients.

    Patients stay whole, every stratum gives the same share, and a larger share holds everyone of a smaller one.
    """
    train = _first_in_queue(task, cohort, split.train, share, FEWEST_TRAINING, seed)
    validation = _first_in_queue(task, cohort, split.validation, share, FEWEST_VALIDATION, seed)
    return replace(split, train=train, validation=validation)


def training_patients(cohort: Cohort, splits: Sequence[Split]) -> float:
    """Return how many patients a fold learns from on average, its validation patients included."""
    counts = [len({cohort.samples[index].patient for index in split.train + split.validation}) for split in splits]
    return sum(counts) / len(counts)


def _first_in_queue(
    task: Task, cohort: Cohort, indices: tuple[int, ...], share: float, fewest: int, seed: int
) -> tuple[int, ...]:
    if not indices:
        return ()
    samples = [cohort.samples[index] for index in indices]
    patients = [sample.unit for sample in samples]
    patient_of, counts = count_strata(task, samples, patients, VALUE_BINS)
    queue = lasting_queue(seed, "learning curve")(sorted(set(patients)))
    kept = np.zeros(len(counts), dtype=bool)
    for holds in (counts > 0).T:
        holders = queue[holds[queue]]
        kept[holders[: max(fewest, round(share * len(holders)))]] = True
    return tuple(np.array(indices)[kept[patient_of]].tolist())
