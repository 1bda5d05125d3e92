"""Calibration, prediction sets, thresholds, survival curves and unfamiliar bags, on simulated outputs."""

import lifelines
import numpy as np
import pytest
from lifelines.statistics import multivariate_logrank_test
from scipy.special import softmax
from simulated import set_coverage, train_network
from sklearn.metrics import precision_recall_curve, roc_auc_score

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.confidence.coarse import LowerBounds
from wsi_pipeline.stages.evaluate.confidence.familiarity import Reference
from wsi_pipeline.stages.evaluate.drawing import new_axes
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.evaluate.sites import site_dependence
from wsi_pipeline.stages.tasks.catalogue import TASKS
from wsi_pipeline.stages.tasks.classification.calibration import ClassCalibration, Reliability, Scaling
from wsi_pipeline.stages.tasks.classification.charts import mean_roc, precision_recall_chart
from wsi_pipeline.stages.tasks.survival.charts import _draw_groups
from wsi_pipeline.stages.tasks.survival.risks import RiskModel, log_rank


def overconfident(rng, rows, classes=3):
    true = rng.dirichlet(np.ones(classes), rows)
    truth = (true.cumsum(1) < rng.random((rows, 1))).sum(1)
    return Scored(np.arange(rows), truth, true**3 / (true**3).sum(1, keepdims=True))


def test_calibration_undoes_overconfidence_and_keeps_the_likeliest_class():
    rng = np.random.default_rng(0)
    held_out, new = overconfident(rng, 2000), overconfident(rng, 5000)
    scaling = Scaling.fit(held_out.output, held_out.truth)
    assert scaling.sharpness == pytest.approx(1 / 3, abs=0.04) and scaling.bias == [0, 0, 0]
    calibrated = scaling.probabilities(new.output)
    assert Reliability.of(calibrated, new.truth).error < 0.03 < 0.15 < Reliability.of(new.output, new.truth).error


def test_calibration_undoes_a_large_shift_from_sixty_patients():
    rng = np.random.default_rng(0)
    truth = (np.arange(2060) % 4 == 0).astype(int)
    output = softmax(np.c_[np.zeros(2060), 2 * truth + rng.normal(size=2060) - 12], axis=1)
    calibrated = Scaling.fit(output[:60], truth[:60]).probabilities(output[60:])
    assert calibrated[:, 1].mean() == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize(("classes", "rows"), [(3, 19), (6, 29)])
def test_sets_from_few_patients_cover_what_was_asked(classes, rows):
    rng, covered = np.random.default_rng(0), []
    for _ in range(40):
        calibration = ClassCalibration.fit(overconfident(rng, rows, classes), EvidenceSettings())
        new = overconfident(rng, 300, classes)
        covered.append(calibration.confidence_at(0.9).sets(new.output)[np.arange(300), new.truth].mean())
    assert 0.885 < np.mean(covered) < 0.94


def test_a_folds_sets_the_ensembles_and_the_final_models_all_cover():
    cohorts = [set_coverage(3, 150, train_network, seed) for seed in range(10)]
    # A fold's threshold rests on its 12 validation patients, and so errs on the side of larger sets.
    for model, most in {"folds": 0.98, "model": 0.96, "final": 0.96}.items():
        assert 0.88 < np.mean([cohort[model] for cohort in cohorts]) < most, model


@pytest.mark.parametrize("rows", [0, 40])
def test_too_few_patients_give_the_set_of_all_classes(rows):
    held_out = overconfident(np.random.default_rng(0), rows)
    eight_patients = Scored(np.arange(rows) % 8, held_out.truth, held_out.output)
    confidence = ClassCalibration.fit(eight_patients, EvidenceSettings()).confidence_at(0.9)
    assert confidence.sets(np.array([[0.999, 0.001, 0]])).all()


@pytest.mark.parametrize("level", [0.42, 0.83, 0.9, 0.93])
def test_a_bound_holds_between_the_stored_levels_and_is_no_patients_score(level):
    cohorts = np.random.default_rng(0).random((300, 60))
    bounds = [LowerBounds.fit(scores) for scores in cohorts]
    assert level - 0.005 < np.mean([1 - bound.at(level) for bound in bounds]) < level + 0.03
    assert not set(bounds[0].values) & set(cohorts[0]) and bounds[0].at(0.99) is None


def test_the_summary_of_a_cohort_notices_a_shift_in_a_direction_that_it_does_not_vary_in():
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(4, 64))
    bags = rng.normal(size=(500, 4)) @ directions + 0.2 * rng.normal(size=(500, 64))
    reference = Reference.fit(bags[:100], np.arange(100))
    assert (reference.distances(bags[100:]) > 1).mean() < 0.05
    assert (reference.distances(bags[100:] + 0.4 * rng.normal(size=64)) > 1).mean() > 0.95


@pytest.mark.parametrize("groups", [2, 4])
def test_kaplan_meier_and_log_rank_match_lifelines_with_ties(groups):
    rng = np.random.default_rng(groups)
    group, events = rng.integers(groups, size=120), rng.random(120) < 0.6
    times = np.ceil(rng.exponential(5 + group))
    axes = new_axes("curves", "Curves", "Time", "No event")
    _draw_groups(axes, times, events, np.zeros(120, bool), inflation=1)
    steps, shares = axes.lines[0].get_data()
    np.testing.assert_allclose(shares, lifelines.KaplanMeierFitter().fit(times, events).predict(steps))
    assert log_rank(times, events, group) == pytest.approx(multivariate_logrank_test(times, group, events).p_value)
    assert log_rank(times, events, group * 0) is None


def test_survival_curves_recover_the_true_ones():
    rng = np.random.default_rng(0)
    risk = rng.standard_normal(4000)
    death, last_seen = rng.exponential(np.exp(-0.7 * risk)), rng.exponential(3, 4000)
    rows = Scored(np.arange(4000), np.minimum(death, last_seen), 10 * risk - 3, death < last_seen)
    model, times, asked = RiskModel.fit(rows, rows), np.array([0, 0.5, 1]), np.array([-1, 1])
    assert model.cut == pytest.approx(np.median(rows.output), abs=0.1)
    np.testing.assert_allclose(
        model.curves(10 * asked - 3, times), np.exp(-np.outer(np.exp(0.7 * asked), times)), atol=0.03
    )


def test_curves_match_scikit_learn():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=200)
    scores = (truth + rng.standard_normal(200)).round(1)
    rates, hits = mean_roc([Scored(np.arange(200), truth, np.c_[-scores, scores])], [1])
    assert np.trapezoid(hits, rates) == pytest.approx(roc_auc_score(truth, scores), abs=0.003)
    precision, recall, _ = precision_recall_curve(truth, scores)
    np.testing.assert_allclose(
        precision_recall_chart(Scored(np.arange(200), truth, np.c_[-scores, scores]), {1: "b"})
        .axes[0]
        .lines[0]
        .get_xydata()
        .T[:, 1:],
        [recall[-2::-1], precision[-2::-1]],
    )


def test_only_bags_unlike_the_cohort_are_unfamiliar():
    rng = np.random.default_rng(0)
    reference = Reference.fit(np.repeat(rng.standard_normal((60, 32)), 4, axis=0), np.repeat(np.arange(60), 4))
    assert (reference.distances(rng.standard_normal((300, 32))) > 1).mean() < 0.05
    assert (reference.distances(rng.standard_normal((300, 32)) + 2) > 1).all()


@pytest.mark.parametrize("task", ["classification", "regression", "survival"])
def test_a_site_that_gives_the_label_away_is_noticed(task):
    def cohort(site):
        return [
            Sample(str(i), (), str(i), "ab"[i % 2], i % 2, 1 + i % 2 * 50 + i / 10, True, str(site(i)))
            for i in range(60)
        ]

    assert (
        site_dependence(TASKS[task], cohort(lambda i: i % 4))
        < 0.01
        < 0.2
        < site_dependence(TASKS[task], cohort(lambda i: i % 3))
    )
