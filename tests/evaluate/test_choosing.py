import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.evaluate.choosing import averaged, best_candidate, best_overall, worth_averaging
from wsi_pipeline.stages.tasks.catalogue import TASKS


def scored(patients, signal, seed):
    truth = np.arange(patients) % 2
    p = 1 / (1 + np.exp(-signal * (truth - 0.5) - np.random.default_rng(seed).normal(size=patients)))
    samples = [Sample(str(i), (), str(i), "ab"[each]) for i, each in enumerate(truth)]
    return TASKS["classification"].scoring.scored("ab", samples, np.c_[1 - p, p])


def test_only_a_member_that_is_clearly_behind_is_left_out():
    assert worth_averaging(TASKS["classification"], [scored(40, 0, 0), scored(40, 6, 1), scored(40, 4, 2)]) == [1, 2]
    assert worth_averaging(TASKS["classification"], [scored(12, 1, seed) for seed in range(3)]) == [0, 1, 2]


def test_risks_are_put_on_one_scale_and_probabilities_are_not():
    members = [{"train": [-1, 1], "validation": [], "test": [2]}, {"train": [0, 200], "validation": [], "test": [100]}]
    assert averaged(TASKS["survival"], members)[0]["test"] == [1]
    assert averaged(TASKS["regression"], members)[0]["test"] == [51]


def test_the_best_trial_has_the_best_score_and_then_the_least_loss():
    assert best_candidate([None, -0.4, -0.2, -0.2], [0.1, 0.2, 0.9, 0.8]) == 3
    folds = [[None, -0.5, -0.1], [0.9, -0.5, -0.2], [None, None, None]]
    assert best_overall([[{"validation_score": score, "used": 0} for score in fold] for fold in folds]) == 2
