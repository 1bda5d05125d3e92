"""The permutation test of `linear`."""

from dataclasses import replace

import numpy as np
import pytest

from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.scores import permutation
from wsi_pipeline.stages.tasks.catalogue import TASKS

CLASSES = TASKS["classification"]


def cohort_of(task, values, slides_each=1):
    """Every kind of outcome follows the `values`, one for each patient."""
    grades = np.argsort(np.argsort(values)) * 3 // len(values)
    samples = [
        Sample(f"{i}-{copy}", (), f"{i}", "abc"[grades[i]], value, float(np.exp(-value)), event=i % 4 > 0)
        for i, value in enumerate(values)
        for copy in range(slides_each)
    ]
    return Cohort(task.name, "slide", tuple(samples), tuple("abc"), task_declared=True)


def folds_of(task, cohort, seeds=(0,)):
    return [split for seed in seeds for split in make_splits(task, cohort, SplitSettings(folds=3), seed)[0]]


def p_of(task, cohort, splits, means):
    return list(permutation.shuffled_p_values(task, cohort, splits, means))[-1]


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_p_is_uniform_without_a_signal_though_slides_and_seeds_repeat_and_least_with_one(task):
    rng = np.random.default_rng(0)
    values = rng.normal(size=30)
    cohort = cohort_of(task, values, slides_each=3)
    splits = folds_of(task, cohort, seeds=(0, 1))

    def slides_of(patients):
        return patients.repeat(3, axis=0) + 0.1 * rng.normal(size=(90, 6))

    null = np.array([p_of(task, cohort, splits, slides_of(rng.normal(size=(30, 6)))) for _ in range(150)])
    assert (null <= 0.05).mean() < 0.1 and 0.38 < (null <= 0.5).mean() < 0.62
    assert p_of(task, cohort, splits, slides_of(values[:, None] + 0.3 * rng.normal(size=(30, 6)))) == 0.001


def test_a_signal_between_the_two_slides_of_each_patient_is_found():
    samples = tuple(Sample(f"{i}{label}", (), f"{i}", label) for i in range(15) for label in "ab")
    cohort = Cohort(CLASSES.name, "slide", samples, ("a", "b"))
    means = np.random.default_rng(0).normal(size=(30, 6)) + 2 * (np.arange(30) % 2)[:, None]
    assert p_of(CLASSES, cohort, folds_of(CLASSES, cohort), means) < 0.005


def test_a_signal_in_a_direction_of_little_variance_is_found():
    rng = np.random.default_rng(0)
    values = rng.normal(size=90)
    task = TASKS["regression"]
    cohort = cohort_of(task, values)
    means = rng.normal(size=(90, 2)) @ rng.normal(size=(2, 40)) + 0.15 * values[:, None] * rng.normal(size=40)
    assert p_of(task, cohort, folds_of(task, cohort), means) < 0.05


def test_the_models_own_scores_give_the_far_tail_and_veto_a_model_that_failed():
    rng = np.random.default_rng(0)
    values = rng.normal(size=90)
    task = TASKS["regression"]
    cohort = cohort_of(task, values)
    splits = folds_of(task, cohort)
    signal = values[:, None] + rng.normal(size=(90, 6))
    good = [Scored(np.array(own.test), values[list(own.test)], signal[list(own.test)].mean(1)) for own in splits]
    bad = [replace(fold, output=-fold.output) for fold in good]
    assert permutation.linear_p(task, cohort, splits, signal, good, 2.5) < 1e-6
    assert permutation.linear_p(task, cohort, splits, signal, bad, 2.5) > 0.5
    assert permutation.linear_p(task, cohort, splits, np.ones((90, 6)), good, 2.5) == 1
