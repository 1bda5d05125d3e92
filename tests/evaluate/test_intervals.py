from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import check_grad
from scipy.stats import norm, pearsonr
from sklearn.linear_model import LogisticRegression

from wsi_pipeline.stages.aggregate import ridge
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Covariate, Sample
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.effects import effect_rows
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions
from wsi_pipeline.stages.evaluate.scores.intervals import above_chance, adjusted, inflation_of, summarise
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
    family = CLASSES.objective.fit_family(["a", "b", "c"], samples, False)
    ours = ridge.fit_ridge(CLASSES, family, rows, samples)
    theirs = LogisticRegression(C=1 / (0.01 * rows.var(0).sum() * 60), tol=1e-8).fit(
        rows, [each.label for each in samples]
    )
    np.testing.assert_allclose(family.predict(rows @ ours.weights + ours.bias), theirs.predict_proba(rows), atol=1e-3)


@pytest.mark.parametrize("auc", [0.65, 0.8, 0.95])
def test_intervals_of_four_positives_in_thirty_cover(auc):
    rng, truth, hits = np.random.default_rng(0), (np.arange(30) < 4).astype(int), 0
    for _ in range(100):
        score = rng.normal(size=30) + truth * norm.ppf(auc) * 2**0.5
        fold = Scored(np.arange(30), truth, np.c_[-score, score])
        low, high = summarise(CLASSES.scoring, [fold], draws=100)["auc"]["ci95"]
        hits += low <= auc <= high
    assert hits >= 92


def test_the_patients_of_a_fold_that_lacks_a_class_are_counted():
    output = np.random.default_rng(0).dirichlet([1, 1], 10)
    folds = [Scored(np.arange(10), np.arange(10) % 2, output), Scored(np.arange(10, 17), np.zeros(7), output[:7])]
    scores = summarise(CLASSES.scoring, folds, draws=10)
    assert scores["auc"]["patients_left_out"] == 7 and "patients_left_out" not in scores["accuracy"]


def test_a_correlation_is_found_where_r2_is_not():
    rng, scoring, folds = np.random.default_rng(0), TASKS["regression"].scoring, []
    for fold in range(5):
        output = rng.normal(size=60)
        folds.append(Scored(np.arange(60) + 60 * fold, 0.3 * output + 0.95 * rng.normal(size=60), 0.6 * output))
    scores = summarise(scoring, folds, inflation=CROSS_VALIDATED)
    assert scores["pearson_r"]["folds"] == pytest.approx([pearsonr(fold.truth, fold.output)[0] for fold in folds])
    assert scores["r2"]["ci95"][0] < 0 < scores["pearson_r"]["ci95"][0]
    assert above_chance(scoring, folds, CROSS_VALIDATED) < 0.01


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_a_covariate_that_repeats_another_is_named_and_blanks_nothing_else(task):
    samples, rng = samples_of(90), np.random.default_rng(1)
    ages = rng.uniform(30, 80, 90)
    samples = [
        replace(sample, covariates=(float(round(age)), float(round(365.25 * age)), 1.0))
        for sample, age in zip(samples, ages, strict=True)
    ]
    output = rng.dirichlet([1] * 3, 90) if task.scoring.output_ndim == 2 else rng.normal(size=90)
    part = Part("0", 0, samples, output, list(range(90)))
    covariates = [Covariate(name, "number") for name in ("years", "days", "constant")]
    rows = effect_rows(task, Predictions([part], "abc", "slide", True, True, 0.9, covariates))[:4]
    assert [row["p"] is not None for row in rows] == [True, True, False, False]
    assert "collinear with years" in rows[2]["note"] and "same for every patient" in rows[3]["note"]


@pytest.mark.parametrize("misses", [0, 1])
def test_a_widened_interval_stays_within_its_metrics_range_and_never_collapses(misses):
    truth, calls = np.arange(30) % 3, np.r_[[2] * misses, np.arange(30)[misses:] % 3].astype(int)
    interval = summarise(TASKS["ordinal"].scoring, [Scored(np.arange(30), truth, np.eye(3)[calls])], inflation=3)[
        "kappa"
    ]["ci95"]
    assert interval[0] < interval[1] == 1 if misses else interval is None
