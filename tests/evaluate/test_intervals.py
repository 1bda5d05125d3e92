from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import check_grad
from sklearn.linear_model import LogisticRegression

from wsi_pipeline.stages.aggregate import ridge
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Cohort, Covariate, Sample, Split
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.parts import CrossValidated
from wsi_pipeline.stages.evaluate.scores.intervals import adjusted, inflation_of, summarise
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.tasks.catalogue import TASKS

CLASSES, CROSS_VALIDATED = TASKS["classification"], inflation_of(5)


def test_cross_validated_noise_escapes_the_plain_interval_but_not_the_corrected_one():
    """With one feature, a fold's model is only a sign, and it is learnt from the other folds."""
    rng, misses = np.random.default_rng(0), {1.0: 0, CROSS_VALIDATED: 0}
    patients, truth, fold_of = np.arange(120).astype(str), np.arange(120) % 2, np.arange(120) % 5
    for feature in rng.normal(size=(300, 120)):
        folds = []
        for test in (fold_of == fold for fold in range(5)):
            score = feature[test] * np.sign(feature[~test] @ (truth[~test] - 0.5))
            folds.append(Scored(patients[test], truth[test], np.c_[-score, score]))
        for inflation in misses:
            low, high = summarise(CLASSES.scoring, folds, draws=100, inflation=inflation)["auc"]["ci95"]
            misses[inflation] += not low <= 0.5 <= high
    assert misses[CROSS_VALIDATED] <= 0.05 * 300 < misses[1.0]


def test_many_small_classes_and_perfect_scores_get_wide_intervals():
    rng, truth = np.random.default_rng(0), np.arange(45) % 30
    folds = [Scored(np.arange(45) + 45 * fold, truth, rng.dirichlet(np.ones(30), 45)) for fold in range(5)]
    auc = summarise(CLASSES.scoring, folds, inflation=CROSS_VALIDATED)["auc"]
    assert auc["ci95"][0] < 0.4 < auc["mean"] < 0.6 < auc["ci95"][1]
    perfect = Scored(np.arange(20), np.arange(20) % 2, np.eye(2)[np.arange(20) % 2])
    assert summarise(CLASSES.scoring, [perfect])["auc"]["ci95"] == pytest.approx(
        [0.722, 1], abs=1e-3
    )  # Wilson, 10 of 10


def test_corrections_count_only_what_was_tested():
    assert adjusted([0.01, None, 0.04, 0.03], "holm") == pytest.approx([0.03, None, 0.06, 0.06])
    assert adjusted([0.01, None, 0.04, 0.03], "fdr_bh") == pytest.approx([0.03, None, 0.04, 0.04])


def samples_of(count, seed=0):
    rng = np.random.default_rng(seed)
    return [
        Sample(
            f"{i}",
            (f"{i}",),
            f"{i}",
            "abc"[i % 3],
            rng.normal(),
            float(rng.integers(9)),
            bool(i % 2),
            covariates=(rng.normal(),),
        )
        for i in range(count)
    ]


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_a_tasks_linear_model_has_its_networks_loss_and_the_right_gradient(task):
    samples, classes = samples_of(20), ["a", "b", "c"]
    family, objective = (
        task.objective.fit_family(classes, samples, True),
        task.objective.fit_objective(classes, samples, TrainSettings(survival_loss="cox")),
    )
    loss, logits = family.loss(samples), np.random.default_rng(1).normal(size=(20, family.outputs))
    assert (
        check_grad(lambda z: loss(z.reshape(20, -1))[0], lambda z: loss(z.reshape(20, -1))[1].ravel(), logits.ravel())
        < 1e-4
    )
    np.testing.assert_allclose(family.predict(logits), objective.predict(torch.tensor(logits)))
    ratios = [loss(each)[0] / float(objective.loss(torch.tensor(each), samples)) for each in (logits, 3 * logits)]
    assert ratios[0] == pytest.approx(ratios[1])


def test_the_ridge_fit_is_scikit_learns(monkeypatch):
    samples, rows = samples_of(60), np.random.default_rng(0).normal(size=(60, 80))
    monkeypatch.setattr(ridge, "PENALTIES", np.array([0.01]))
    family = CLASSES.fit_family(["a", "b", "c"], samples, False)
    ours = ridge.fit_ridge(CLASSES, family, rows, samples)
    theirs = LogisticRegression(C=1 / (0.01 * rows.var(0).sum() * 60), tol=1e-8).fit(
        rows, [each.label for each in samples]
    )
    np.testing.assert_allclose(family.predict(rows @ ours.weights + ours.bias), theirs.predict_proba(rows), atol=1e-3)


def test_nothing_is_fitted_on_a_folds_own_outcomes_or_on_overfitted_scores():
    samples, rng = samples_of(90), np.random.default_rng(0)
    cohort = Cohort("classification", "slide", tuple(samples), ("a", "b", "c"), covariates=(Covariate("x", "number"),))
    thirds = [tuple(range(start, start + 30)) for start in (0, 30, 60)]
    splits = [Split(f"{k}", thirds[k - 1] + thirds[k - 2][:20], thirds[k - 2][20:], thirds[k]) for k in range(3)]
    outputs = [
        {
            "test": rng.dirichlet([9] * 3, 30),
            "validation": rng.dirichlet([9] * 3, 10),
            "train": np.eye(3)[np.array(s.train) % 3],
        }
        for s in splits
    ]
    evidence = EvidenceSettings(positive="b", sensitivity=0.8)
    first = CrossValidated(CLASSES, cohort, splits, outputs, evidence).parts()[0]
    assert first.output.max() < 0.6
    changed = [replace(each, label="c") for each in samples[:30]] + samples[30:]
    changed[1] = replace(changed[1], covariates=(99.0,))
    second = CrossValidated(CLASSES, replace(cohort, samples=tuple(changed)), splits, outputs, evidence).parts()[0]
    assert np.array_equal(first.output[2:], second.output[2:]) and first.extras == second.extras


@pytest.mark.parametrize("misses", [0, 1])
def test_a_widened_interval_stays_within_its_metrics_range_and_never_collapses(misses):
    truth, calls = np.arange(30) % 3, np.r_[[2] * misses, np.arange(30)[misses:] % 3].astype(int)
    interval = summarise(TASKS["ordinal"].scoring, [Scored(np.arange(30), truth, np.eye(3)[calls])], inflation=3)[
        "kappa"
    ]["ci95"]
    assert interval[0] < interval[1] == 1 if misses else interval is None
