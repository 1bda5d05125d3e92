"""auto, [tune] and --final: what they choose, what they reuse, and that no test patient has a say."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import rot, rows, write_bag

import wsi_pipeline
from wsi_pipeline import UsageError

QUICK = {"labels": "labels.csv", "fold_column": "fold", "epochs": 2}
CLASSES, SURVIVAL = QUICK | {"target": "label"}, QUICK | {"time": "months", "event": "event"}


def write_labels(swapped_fold=None):
    lines = ["slide_id,case_id,label,months,event,fold,age"]
    for i in range(40):
        high = (i % 2 == 1) != (i // 2 % 2 == swapped_fold)
        lines.append(
            f"s{i:02},p{i:02},{'ab'[high]},{60 - 40 * high + i % 7},{int(i % 5 > 0)},{i // 2 % 2},{50 + i % 9}"
        )
    Path("labels.csv").write_text("\n".join(lines))


@pytest.fixture
def bags(here, inline, uncharted):
    rng = np.random.default_rng(0)
    for i in range(40):
        write_bag(f"bags/s{i:02}.h5", (rng.normal(size=(5, 16)) + 0.7 * (i % 2)).astype(np.float32))
    write_labels()
    wsi_pipeline.import_features("bags", "f", encoder="drawn")


def held_out(run, fold):
    return json.loads((run / "run.json").read_text())["parts"][fold]["output"]


@pytest.mark.parametrize("task", [CLASSES, SURVIVAL], ids=["classes", "survival"])
def test_auto_reuses_folds_and_its_one_model_gives_its_predictions(bags, capsys, task):
    wsi_pipeline.train(aggregator="max", **task)
    (run,) = wsi_pipeline.train(aggregator="auto", **task).runs
    said, table = capsys.readouterr().err, rows(run / "candidates.csv")
    used = [row["aggregator"] for row in table if row["fold"] == "0" and row["used"] == "1"]
    assert "Folds: 8 computed, 2 cached" in said and f"Fold 0 uses {', '.join(used)}." in said
    assert {"deltamil", "querent"} < {row["aggregator"] for row in table}
    wsi_pipeline.train(aggregator="querent", **task)
    assert "Folds: 0 computed, 2 cached" in capsys.readouterr().err

    shutil.copytree(run / "model", "alone")
    shutil.rmtree("wsi-out/checkpoints")
    (predicted,) = wsi_pipeline.predict(model="alone").runs
    by_fold = np.array(json.loads((predicted / "run.json").read_text())["parts"][0]["fold_outputs"])
    for fold in (0, 1):
        np.testing.assert_allclose(by_fold[fold, np.arange(40) // 2 % 2 == fold], held_out(run, fold), atol=1e-4)
    attention = wsi_pipeline.load_model("alone").attention(wsi_pipeline.open_features()["s00"].features)
    assert attention.shape == (5,) and attention.sum() == pytest.approx(1, abs=1e-5)
    assert not wsi_pipeline.explain("s00", name="auto").failed


@pytest.mark.parametrize("choice", [{"aggregator": "auto"}, {"aggregator": "mean", "tune": {"dropout": [0, 0.3, 0.6]}}])
def test_a_folds_own_test_labels_change_nothing_that_it_predicts(bags, choice):
    (first,) = wsi_pipeline.train(name="first", **CLASSES, **choice).runs
    write_labels(swapped_fold=0)
    (second,) = wsi_pipeline.train(name="second", **CLASSES, **choice).runs
    assert held_out(first, 0) == held_out(second, 0) and held_out(first, 1) != held_out(second, 1)


def test_a_search_takes_the_best_trial_and_a_longer_one_trains_only_the_new(bags, capsys):
    Path("wsi-pipeline.toml").write_text("[tune]\ntrials = 2\ntrain.learning_rate = { low = 1e-7, high = 1e-2 }\n")
    wsi_pipeline.train(aggregator="mean", **CLASSES)
    (run,) = wsi_pipeline.train(aggregator="mean", settings={"tune.trials": "3"}, **CLASSES).runs
    assert "Folds: 2 computed, 4 cached" in capsys.readouterr().err
    table = [row for row in rows(run / "candidates.csv") if row["fold"] == "1"]
    (best,) = (row for row in table if row["used"] == "1")
    assert len(table) == 3 and float(best["validation_score"]) == max(float(row["validation_score"]) for row in table)
    rate = best["train.learning_rate"]
    (plain,) = wsi_pipeline.train(aggregator="mean", name="plain", config=[], learning_rate=rate, **CLASSES).runs
    assert "0 computed" in capsys.readouterr().err and held_out(plain, 1) == held_out(run, 1)
    page = (run / "report.html").read_text()
    assert f"train.learning_rate = {rate}" in page and "chose settings within each fold" in page


def test_a_trial_that_diverges_is_left_out_and_is_no_model_to_anything_else(bags, capsys):
    wild = CLASSES | {"aggregator": "mean", "final": True}
    (run,) = wsi_pipeline.train(tune={"learning_rate": [1e30, 1e-3]}, **wild).runs
    assert "trial 1 fold 0 diverged" in capsys.readouterr().err
    assert [row["used"] for row in rows(run / "candidates.csv")] == ["0", "1", "0", "1"]
    assert json.loads((run / "final/model.json").read_text())["settings"]["train"]["learning_rate"] == 1e-3
    with pytest.raises(UsageError, match="Training diverged"):
        wsi_pipeline.train(learning_rate=1e30, **wild)
    with pytest.raises(UsageError, match="Every trial"):
        wsi_pipeline.train(tune={"learning_rate": [1e30]}, **wild)


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ({"lerning_rate": [1e-3]}, "Did you mean train.learning_rate"),
        ({"learning_rate": [-1]}, "greater than 0"),
        ({"learning_rate": []}, "has no values"),
        ({"learning_rate": {"low": 1, "high": 0.1}}, "low must be below high"),
        ({"learning_rate": {"low": 1}}, "high field required"),
        ({"folds": [2, 3]}, "cannot vary split.folds"),
        ({"seed": [0, 1]}, "cannot vary train.seed"),
        ({"trials": 5}, "names no setting"),
        ({"trials": 10**9, "dropout": [0.1]}, "from 1 to 1000"),
    ],
)
def test_a_wrong_search_is_refused_before_any_slide_is_read(project, tune, message):
    with pytest.raises(UsageError, match=message):
        wsi_pipeline.run("slides", out="new", labels="labels.csv", target="label", folds=3, tune=tune)
    assert not Path("new").exists()


@pytest.mark.parametrize(
    "asked",
    [CLASSES | {"aggregator": "mean"}, SURVIVAL | {"aggregator": "auto", "covariates": "age"}],
    ids=["classes", "auto with covariates"],
)
def test_a_final_model_is_added_to_its_run_and_changes_no_score(bags, capsys, asked):
    before = wsi_pipeline.train(**asked)
    wsi_pipeline.clean(yes=True)
    after = wsi_pipeline.train(final=True, **asked)
    assert (after.runs, after.metrics) == (before.runs, before.metrics) and len(
        list(Path("wsi-out/runs").iterdir())
    ) == 1
    final = after.runs[0] / "final"
    assert [path.name for path in final.glob("fold-*")] == ["fold-0.safetensors"]
    result = wsi_pipeline.predict(model=final, labels="labels.csv")
    table = result.predictions
    assert table["seen_in_training"].all() and not result.metrics
    assert np.corrcoef(table["p_b" if "target" in asked else "risk"], np.arange(40) % 2)[0, 1] > 0.6
    assert "fitted on all patients" in (result.runs[0] / "report.html").read_text()

    weights = (final / "fold-0.safetensors").read_bytes()
    rot(final / "fold-0.safetensors")
    wsi_pipeline.train(final=True, **asked)
    assert (final / "fold-0.safetensors").read_bytes() == weights
    wsi_pipeline.clean(yes=True, name=after.runs[0].name)
    assert not after.runs[0].exists()


def test_compare_adds_the_linear_floor_unless_told_not_to(bags):
    def models(**flags):
        run, *members = wsi_pipeline.compare(**CLASSES, **flags).runs
        compared = list(dict.fromkeys(row["model"] for row in rows(run / "comparison.csv")))
        assert [each.name for each in members] == compared
        return compared

    assert models(aggregators="mean") == ["mean", "linear"] and models(aggregators="linear,mean") == ["linear", "mean"]
    assert models(aggregators="mean", floor=False) == ["mean"]


def test_compare_refuses_an_exclusion_list_that_matches_no_slide(bags):
    Path("wrong.csv").write_text("slide_id\nnobody\n")
    with pytest.raises(UsageError, match="matches no slide"):
        wsi_pipeline.compare(aggregators="linear,mean", exclude_slides="wrong.csv", **CLASSES)


def test_a_dry_run_on_stored_features_is_refused_and_predicts_nothing(bags):
    (run,) = wsi_pipeline.train(aggregator="linear", **SURVIVAL).runs
    with pytest.raises(UsageError, match="Give slides"):
        wsi_pipeline.predict(model=run, dry_run=True)
    assert not (run.parent / "predict").exists()
