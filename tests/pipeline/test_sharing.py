"""A model that leaves the hospital: it holds no patient, works alone, has a card, and can be calibrated again."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from huggingface_hub import ModelCard, constants
from support import rows, write_bag

import wsi_pipeline
from wsi_pipeline import UsageError

pytestmark = pytest.mark.usefixtures("here", "inline", "uncharted")
OUTCOMES = {
    "classes": {"target": "label", "positive": "b", "sensitivity": 0.8},
    "grades": {"target": "grade", "task": "ordinal"},
    "values": {"target": "months", "task": "regression"},
    "survival": {"time": "months", "event": "event", "horizons": "10"},
}
LINEAR = {"aggregator": "linear", "folds": 2, "name": "m"}
MODEL = "wsi-out/runs/m/model"


def hospital(name, count, out="wsi-out", shift=0.0, seed=0):
    """Import a cohort whose ids and paths are marked, and whose numbers have many digits. Return its table."""
    rng = np.random.default_rng([seed, count])
    positive = np.arange(count) % 2
    severity = positive + rng.normal(0, 0.5, count)
    ids = [f"MARKED{name}{number}x" for number in range(count)]
    table = pd.DataFrame(
        {
            "slide_id": [f"slide{name}" for name in ids],
            "case_id": [f"case{name}" for name in ids],
            "site": [f"MARKEDsite{number // 2 % 2}" for number in range(count)],
            "label": np.array(["a", "b"])[positive],
            "grade": np.array(["G1", "G2", "G3"])[np.digitize(severity, [0.2, 0.8])],
            "months": (30 * np.exp(-severity) * rng.uniform(0.5, 1.5, count)).round(6),
            "event": (rng.random(count) < 0.8).astype(int),
            "age": rng.uniform(30, 80, count).round(6),
        }
    )
    for slide, signal in zip(table["slide_id"], severity, strict=True):
        features = rng.normal(size=(3, 8)) + (signal - shift) * (np.arange(8) < 4)
        write_bag(f"MARKED{name}/{slide}.h5", features.astype(np.float32), 256)
    table.to_csv(f"MARKED{name}.csv", index=False)
    wsi_pipeline.import_features(f"MARKED{name}", f"MARKED{name}", encoder="uni", slide_mpp=0.5, out=out)
    return table


def bags_of(name, out="wsi-out"):
    return {"features": f"MARKED{name}", "labels": f"MARKED{name}.csv", "out": out}


def assert_holds_nobody(model, run, table, out):
    text = "".join(path.read_bytes().decode("latin-1") for path in model.iterdir())
    assert "MARKED" not in text and str(Path.cwd()) not in text
    written = (model / "model.json").read_text() + (model / "README.md").read_text()
    numbers = np.array(re.findall(r"\d+\.\d{4,}", written), float)
    outputs = pd.read_csv(run / "predictions.csv").filter(regex="^(p_|risk$|slides_p_|slides_risk)")
    for values in (table["months"], table["age"], outputs.to_numpy().ravel()):
        assert not np.isclose(numbers[:, None], np.asarray(values), rtol=1e-8, atol=0).any()
    stored = wsi_pipeline.open_features(out)
    means = np.stack([stored[slide].features.astype(float).mean(0) for slide in table["slide_id"]])
    for path in model.glob("*.safetensors"):
        for array in safetensors.numpy.load_file(path).values():
            if array.shape[-1:] == (8,):
                assert np.abs(array.reshape(-1, 1, 8) - means).max(2).min() > 0.01


def test_a_model_holds_no_patient_and_does_not_grow_with_the_cohort():
    variants = {name: {"aggregator": "linear", "covariates": "age"} | outcome for name, outcome in OUTCOMES.items()}
    variants["auto"] = OUTCOMES["survival"] | {"aggregator": "auto", "epochs": 1}
    sizes = {name: [] for name in variants}
    for count in (80, 200):
        out = f"out{count}"
        table = hospital(str(count), count, out)
        flags = bags_of(count, out) | {"fold_column": "site", "where": "case_id!=" + table["case_id"][0], "final": True}
        for name, variant in variants.items():
            (run,) = wsi_pipeline.train(name=name, **flags, **variant).runs
            for model in (run / "model", run / "final"):
                assert_holds_nobody(model, run, table, out)
            # Which members `auto` keeps decides the size of its weights.
            files = [path for path in (run / "model").iterdir() if name != "auto" or "fold" not in path.name]
            sizes[name].append(sum(path.stat().st_size for path in files))
    for name, (small, large) in sizes.items():
        assert large < (1.03 if name != "auto" else 1.3) * small, name


@pytest.mark.parametrize("outcome", OUTCOMES.values(), ids=OUTCOMES)
def test_a_copied_model_predicts_the_same_and_can_be_calibrated(outcome):
    hospital("A", 60)
    wsi_pipeline.train(covariates="age", **LINEAR, **outcome, **bags_of("A"))
    hospital("B", 60, shift=1, seed=1)
    at_home = wsi_pipeline.predict(model=MODEL, **bags_of("B")).predictions
    shutil.copytree(MODEL, "sent")
    shutil.rmtree("wsi-out")
    table = hospital("B", 60, "there", shift=1, seed=1)
    away = wsi_pipeline.predict(model="sent", **bags_of("B", "there")).predictions
    pd.testing.assert_frame_equal(*(found.drop(columns="seen_in_training") for found in (at_home, away)), atol=1e-5)

    result = wsi_pipeline.calibrate(model="sent", name="local", **bags_of("B", "there"))
    (run,) = result.runs
    for weights in Path("sent").glob("fold-*"):
        assert (run / "model" / weights.name).read_bytes() == weights.read_bytes()
    assert_holds_nobody(run / "model", run, table, "there")
    assert 'id="calibration"' in (run / "report.html").read_text()
    assert "60 patients" in (run / "model/README.md").read_text().partition("## Local calibration")[2]
    ideals = {"coverage": 0.9, "mean_error": 0, "observed_over_expected_events": 1}
    (measure,) = ideals.keys() & result.metrics.keys()
    before, after = (abs(result.metrics[measure][when] - ideals[measure]) for when in ("before", "mean"))
    assert after < before
    again = wsi_pipeline.predict(model=run, name="again", **bags_of("B", "there"))
    assert again.predictions["seen_in_training"].all() and not again.metrics


def test_calibrating_brings_sensitivity_back_for_later_patients():
    hospital("A", 100)
    wsi_pipeline.train(target="label", positive="b", sensitivity=0.9, **LINEAR, **bags_of("A"))
    hospital("B", 60, shift=1, seed=1)
    hospital("C", 120, shift=1, seed=2)
    (run,) = wsi_pipeline.calibrate(model=MODEL, name="local", **bags_of("B")).runs
    before, after = (wsi_pipeline.predict(model=model, **bags_of("C")) for model in (MODEL, run))
    assert before.metrics["sensitivity"]["mean"] < 0.7 and after.metrics["sensitivity"]["mean"] > 0.8
    assert before.predictions["p_b"].equals(after.predictions["p_b"])
    with pytest.raises(UsageError, match=r"there are 0.*training cohort"):
        wsi_pipeline.calibrate(model=MODEL, **bags_of("A"))
    for flags, message in [
        ({"where": "age<40"}, "20 labelled patients"),
        ({"sensitivity": 0.98}, "takes 49 patients with b"),
        ({"ignore": "a"}, "5 patients of each class"),
        ({"labels": None}, "--labels"),
    ]:
        with pytest.raises(UsageError, match=message):
            wsi_pipeline.calibrate(model=MODEL, **bags_of("B") | flags)


def test_predict_keeps_the_trained_coverage_and_refuses_what_the_model_cannot_promise():
    hospital("A", 40)
    hospital("B", 40, seed=1)
    wsi_pipeline.train(target="label", coverage=0.6, **LINEAR, **bags_of("A"))

    def confidence(**flags):
        (run,) = wsi_pipeline.predict(model=MODEL, **flags, **bags_of("B")).runs
        return json.loads((run / "metrics.json").read_text())["confidence"]

    trained, asked = confidence(), confidence(coverage=0.95)
    assert (trained["coverage_asked"], asked["coverage_asked"]) == (0.6, 0.95)
    assert trained["mean_set_size"] < asked["mean_set_size"]
    with pytest.raises(UsageError, match=r"too few patients with b to promise more than 0\.952"):
        confidence(positive="b", sensitivity=0.99)
    with pytest.raises(UsageError, match="takes 19 patients with b"):  # A fold has only half of the 20.
        wsi_pipeline.train(target="label", positive="b", sensitivity=0.95, **LINEAR, **bags_of("A"))

    wsi_pipeline.train(time="months", event="event", **LINEAR, **bags_of("A"))
    with pytest.raises(UsageError, match="followed only up to"):
        wsi_pipeline.predict(model=MODEL, horizons="10,1825", features="MARKEDB")


@pytest.mark.parametrize("share", [0.1, 0.4], ids=["inner folds", "validation patients"])
def test_a_folds_test_labels_change_none_of_its_predictions_flags_or_sets(share):
    table = hospital("A", 80)
    flags = {"aggregator": "mean", "epochs": 2, "covariates": "age", "fold_column": "site", "validation_share": share}
    tested = table["site"] == "MARKEDsite0"
    results = []
    for labels in (table["label"], table["label"].mask(tested, table["label"].map({"a": "b", "b": "a"}))):
        table.assign(label=labels).to_csv("MARKEDA.csv", index=False)
        results.append(wsi_pipeline.train(**OUTCOMES["classes"], **flags, **bags_of("A")))
    assert ("inner folds" in results[0].counts) == (share == 0.1)
    first, second = (result.predictions.drop(columns="label") for result in results)
    in_fold = first["fold"] == "MARKEDsite0"
    pd.testing.assert_frame_equal(first[in_fold], second[in_fold], check_exact=True)
    assert not first[~in_fold].equals(second[~in_fold])
    assert (first["prediction"] == np.where(first["calibrated_b"] > first["calibrated_a"], "b", "a")).all()


def test_predictions_refer_to_their_model_and_find_it_when_it_has_moved():
    hospital("A", 20)
    wsi_pipeline.train(target="label", **LINEAR, **bags_of("A"))
    shutil.copytree(MODEL, "sent")
    wsi_pipeline.predict(model=MODEL)
    wsi_pipeline.train(target="label", seed=1, **LINEAR, **bags_of("A"))
    assert not list(Path("wsi-out/runs/predict").rglob("*.safetensors")) and not Path("wsi-out/models").exists()
    assert not wsi_pipeline.explain("slideMARKEDA0x", name="predict").failed

    hospital("B", 4, "there")
    for name in ("one", "two"):
        wsi_pipeline.predict(model="sent", out="there", name=name)
    shutil.rmtree("sent")
    assert len(list(Path("there").rglob("fold-0.safetensors"))) == 1
    assert not wsi_pipeline.explain("slideMARKEDB0x", name="two", out="there").failed


def test_another_coverage_reuses_the_final_model():
    hospital("A", 30)
    flags = {"target": "label", "aggregator": "mean", "epochs": 1, "folds": 2, "final": True} | bags_of("A")
    weights = (wsi_pipeline.train(**flags).runs[0] / "final/fold-0.safetensors").read_bytes()
    again = wsi_pipeline.train(coverage=0.8, **flags)
    assert again.counts["final model"] == (0, 1, 0) and again.counts["folds"] == (0, 2, 0)
    assert (again.runs[0] / "final/fold-0.safetensors").read_bytes() == weights


def test_a_model_loads_from_the_hubs_cache_with_its_card_and_none_of_its_code(monkeypatch):
    table = hospital("A", 40)
    table["label"] = table["label"].map({"a": "a|<b>", "b": "b"})
    table.to_csv("MARKEDA.csv", index=False)
    trained = wsi_pipeline.train(**OUTCOMES["classes"], **LINEAR, **bags_of("A"))
    repository = Path("hub/models--lab--model").absolute()
    snapshot = shutil.copytree(MODEL, repository / "snapshots" / ("c" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("c" * 40)
    (snapshot / "model.py").write_text("open('ran', 'w')")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    card = ModelCard.load(snapshot / "README.md")
    assert card.data.library_name == "wsi-pipeline"
    auc = trained.metrics["auc"]
    expected = ["CC-BY-NC-ND-4.0", "40 slides of 40 patients", "128 µm wide", "sensitivity of 80%"]
    expected.append(f"{auc['mean']:.3f} ({auc['ci95'][0]:.3f} to {auc['ci95'][1]:.3f})")
    (snapshot / "README.md").write_text(card.content + "\nIts owner added this line.")

    hospital("B", 4, "there")
    (run,) = wsi_pipeline.predict(model="hf:lab/model", out="there").runs
    report = (run / "report.html").read_text()
    for text in (card.text, report):
        assert [fact for fact in expected if fact not in text] == [] and "a|<b>" not in text.partition("<script")[0]
    assert len(rows(run / "predictions.csv")) == 4 and not Path("ran").exists()
    assert wsi_pipeline.load_model("hf:lab/model").classes == ["a|<b>", "b"]
    with pytest.raises(UsageError, match="not in the local cache"):
        wsi_pipeline.load_model("hf:lab/other")
