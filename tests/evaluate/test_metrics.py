import json
from dataclasses import replace

import numpy as np
import pytest
from lifelines.utils import concordance_index
from sklearn import metrics as reference

from wsi_pipeline.stages.common.task.scoring import Scored, score
from wsi_pipeline.stages.evaluate.scores.intervals import paired_difference, summarise
from wsi_pipeline.stages.evaluate.scores.metrics import resampled
from wsi_pipeline.stages.tasks.catalogue import TASKS
from wsi_pipeline.stages.tasks.survival import scoring


def random_fold(task, seed=0, rows=80, classes=2, signal=1.0):
    """Coarse values, so that ties are everywhere."""
    random = np.random.default_rng(seed)
    patients = np.array([f"p{seed}-{row:04}" for row in range(rows)])
    if task in ("classification", "ordinal"):
        truth = random.integers(classes, size=rows)
        votes = random.integers(1, 5, (rows, classes)) + signal * np.eye(classes)[truth]
        return Scored(patients, truth, votes / votes.sum(axis=1, keepdims=True))
    truth = random.integers(1, 12, rows).astype(float)
    output = signal * truth + random.integers(-4, 5, rows)
    return Scored(patients, truth, output if task == "regression" else -output, random.random(rows) < 0.6)


def take(fold, rows):
    return Scored(*(None if column is None else column[rows] for column in vars(fold).values()))


def expected(task, fold):
    if task == "survival":
        return {"c_index": concordance_index(fold.truth, -fold.output, fold.events)}
    if task == "regression":
        pair = fold.truth, fold.output
        return {
            "r2": reference.r2_score(*pair),
            "mae": reference.mean_absolute_error(*pair),
            "pearson_r": np.corrcoef(*pair)[0, 1],
        }
    calls, ranked = fold.output.argmax(axis=1), fold.output[:, 1] if fold.output.shape[1] == 2 else fold.output
    first = {"auc": reference.roc_auc_score(fold.truth, ranked, multi_class="ovr")}
    if task == "ordinal":
        grades = range(fold.output.shape[1])
        calls = np.rint(fold.output @ grades)
        first = {"kappa": reference.cohen_kappa_score(fold.truth, calls, labels=grades, weights="quadratic")}
    return first | {
        "accuracy": reference.accuracy_score(fold.truth, calls),
        "balanced_accuracy": reference.balanced_accuracy_score(fold.truth, calls),
        "f1": reference.f1_score(fold.truth, calls, average="macro"),
    }


@pytest.mark.parametrize("task", TASKS)
def test_scores_match_scikit_learn_and_lifelines(task, monkeypatch):
    monkeypatch.setattr(scoring, "EVENTS_PER_BLOCK", 16)
    for seed in range(6):
        fold = random_fold(task, seed, classes=2 + seed % 3)
        assert score(TASKS[task].scoring, fold) == pytest.approx(expected(task, fold))


@pytest.mark.parametrize("task", TASKS)
def test_weights_equal_an_actual_resample(task):
    fold = random_fold(task, classes=3)
    resample = take(fold, np.random.default_rng(5).integers(80, size=80))
    drawn = {name: values[0, 1] for name, values in resampled(TASKS[task].scoring, [fold], seed=5, draws=1).items()}
    assert drawn == pytest.approx(expected(task, resample))


def test_survival_is_scored_by_patient_within_each_fold():
    fold = Scored(np.array(list("aab")), np.array([1.5, 1.5, 1.6]), np.array([0, 4, 1.0]), np.ones(3))
    assert score(TASKS["survival"].scoring, fold) == {"c_index": 1}
    assert score(TASKS["survival"].scoring, replace(fold, output=np.array([0, 2, 1 + 1e-9]))) == {"c_index": 0.5}
    later = Scored(np.array(list("ccd")), fold.truth + 10, fold.output + 10, fold.events)
    assert summarise(TASKS["survival"].scoring, [fold, later])["c_index"]["mean"] == 1


def test_undefined_scores_are_none_and_left_out_of_the_mean():
    fold = random_fold("classification", classes=3)
    lacking = take(fold, fold.truth < 2)
    assert [name for name, value in score(TASKS["classification"].scoring, lacking).items() if value is not None] == [
        "accuracy"
    ]
    auc = json.loads(json.dumps(summarise(TASKS["classification"].scoring, [fold, lacking]), allow_nan=False))["auc"]
    assert (auc["folds"], auc["std"]) == ([auc["mean"], None], None)
    censored = replace(random_fold("survival"), events=np.zeros(80))
    assert summarise(TASKS["survival"].scoring, [censored])["c_index"] == {
        "mean": None,
        "std": None,
        "folds": [None],
        "ci95": None,
    }
    assert score(TASKS["regression"].scoring, replace(random_fold("regression"), truth=np.full(80, 0.1)))["r2"] is None


def test_the_interval_has_the_textbook_width():
    accuracy = summarise(
        TASKS["classification"].scoring, [random_fold("classification", seed, 200) for seed in range(5)]
    )["accuracy"]
    mean = accuracy["mean"]
    margin = 1.96 * np.sqrt(mean * (1 - mean) / 1000)
    assert accuracy["ci95"] == pytest.approx([mean - margin, mean + margin], abs=0.005)


@pytest.mark.parametrize("task", TASKS)
def test_repeating_patients_never_narrows_the_interval(task):
    fold = random_fold(task)
    once, in_many_folds, with_many_slides = (
        summarise(TASKS[task].scoring, folds)[TASKS[task].scoring.headline]["ci95"]
        for folds in ([fold], [fold] * 5, [take(fold, np.tile(np.arange(80), 3))])
    )
    assert in_many_folds == pytest.approx(once)
    assert with_many_slides == pytest.approx(once)


@pytest.mark.parametrize("task", TASKS)
def test_paired_difference(task):
    good, chance = ([random_fold(task, seed, signal=signal) for seed in range(3)] for signal in (1, 0))
    name = TASKS[task].scoring.headline
    gain = paired_difference(TASKS[task].scoring, good, chance)[name]
    assert gain["mean"] == pytest.approx(
        summarise(TASKS[task].scoring, good)[name]["mean"] - summarise(TASKS[task].scoring, chance)[name]["mean"]
    )
    assert 0 < gain["ci95"][0] < gain["mean"] < gain["ci95"][1] and gain["p"] < 0.01
    assert paired_difference(TASKS[task].scoring, good, good)[name] == {"mean": 0, "ci95": [0, 0], "p": 1}
    with pytest.raises(ValueError, match="same patients"):
        paired_difference(TASKS[task].scoring, good, chance[::-1])


def test_a_diverged_model_gets_no_score():
    with pytest.raises(ValueError, match="not finite"):
        score(TASKS["survival"].scoring, replace(random_fold("survival"), output=np.full(80, np.nan)))
