"""Held-out cohorts, the site check, and comparisons of feature sets and of finished runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import rows, write_bag

import wsi_pipeline
from wsi_pipeline import UsageError
from wsi_pipeline.stages.evaluate import drawing

pytestmark = pytest.mark.usefixtures("inline")
SITES = ("A1", "B2", "C3", "D4")
PATIENTS = 64
QUICK = {"labels": "cohort.csv", "features": "sharp", "aggregator": "linear", "folds": 2}
FLAGGING = {"target": "label", "positive": "b", "sensitivity": 0.8}
OUTCOMES = {
    "classification": FLAGGING | {"covariates": "age"},
    "regression": {"target": "months", "task": "regression"},
    "survival": {"time": "months", "event": "event", "horizons": 25},
}


def patient(number):
    return f"TCGA-{SITES[number // 16]}-{number:04}"


def slide(number):
    return f"{patient(number)}-01Z-00-DX1"


def write_table(name="cohort.csv", change=lambda number, row: row):
    table = []
    for i in range(PATIENTS):
        row = {"slide_id": slide(i), "case_id": patient(i), "label": "ab"[i % 2], "marker": ("neg", "pos")[i % 3 > 0]}
        table.append(
            change(i, row | {"months": 40 - 20 * (i % 2) + i % 13, "event": int(i % 5 > 0), "age": 50 + i % 7})
        )
    Path(name).write_text("\n".join(",".join(map(str, row)) for row in (table[0], *(row.values() for row in table))))


def import_bags(name, signal, patients=PATIENTS):
    rng = np.random.default_rng(len(name))
    for i in range(patients):
        bag = rng.normal(size=(4, 16)) + signal * (i % 2) * np.eye(16)[0] + 3 * np.eye(16)[1 + i // 16]
        write_bag(f"{name}/{slide(i)}.h5", bag.astype(np.float32))
    wsi_pipeline.import_features(name, name)


@pytest.fixture
def study(once, tmp_path, monkeypatch):
    """Four hospitals that are known only from barcodes, and whose features differ. `blunt1` lacks two slides."""

    def fill(folder):
        monkeypatch.chdir(folder)
        write_table()
        import_bags("sharp", signal=2)
        import_bags("blunt1", signal=0, patients=PATIENTS - 2)

    shutil.copytree(once("hospitals", fill), tmp_path / "study")
    monkeypatch.chdir(tmp_path / "study")


def scores(result):
    return json.loads((result.runs[0] / "metrics.json").read_text())


def model_of(result):
    """Everything in the saved model that a prediction depends on."""
    record = json.loads((result.runs[0] / "model/model.json").read_text())
    return [record[name] for name in ("files", "folds", "calibrations", "extras", "classes", "covariates")]


@pytest.mark.parametrize("task", OUTCOMES)
def test_holdout_scores_as_training_without_them_and_then_predicting(study, task, monkeypatch):
    def picture(chart, kind):  # Laying a chart out takes longer than a training.
        return (
            drawing.picture(chart, kind)
            if chart.name.endswith(("flow", "D4", "external_roc", "external_kaplan_meier"))
            else b""
        )

    monkeypatch.setattr("wsi_pipeline.reports.pages.report.picture", picture)
    flags = QUICK | OUTCOMES[task]
    held = wsi_pipeline.train(**flags, holdout=["site=C3", "site=D4"], name="held")
    figures = {path.stem for path in held.runs[0].glob("figures/*.svg")}
    together = {"classification": "roc", "regression": "predicted_against_true", "survival": "kaplan_meier"}[task]
    assert {"patient_flow", "site_check", f"external_{together}", "external_calibration_D4"} <= figures
    assert list(rows(held.runs[0] / "figures/cohort.csv")[0].values()) == ["Patients", "", "32", "16", "16"]
    assert "| C3 | D4 |" in (held.runs[0] / "model/README.md").read_text()

    monkeypatch.setattr("wsi_pipeline.commands.result.ensure_report", lambda *_: None)
    monkeypatch.setattr("wsi_pipeline.commands.predict.ensure_report", lambda *_: None)
    apart = wsi_pipeline.train(**flags, where=["site!=C3", "site!=D4"], name="apart")
    predicted = wsi_pipeline.predict(model=apart.runs[0], features="sharp", labels="cohort.csv", where="site=D4")
    assert apart.counts["folds"].computed == 0
    assert model_of(apart) == model_of(held)
    assert scores(held)["metrics"] == apart.metrics
    assert scores(held)["external"]["D4"] == predicted.metrics


def test_nothing_about_the_held_out_changes_the_model(study, uncharted):
    flags = QUICK | OUTCOMES["classification"] | {"holdout": ["site=B2", "site=C3", "site=D4"], "sensitivity": 0.5}
    before = wsi_pipeline.train(**flags, name="before")
    # The held-out rows are the most, so their spelling would win if training read them.
    write_table(change=lambda i, row: row | {"label": "BA"[i % 2], "age": 90} if i >= 16 else row)
    write_bag(f"sharp/{slide(20)}.h5", np.full((9, 16), 50, np.float32))
    wsi_pipeline.import_features("sharp", "sharp")
    after = wsi_pipeline.train(**flags, name="after")
    assert after.counts["folds"].computed == 0
    assert model_of(after) == model_of(before)
    assert scores(before)["external"]["C3"]["auc"]["mean"] > 0.7 > 0.3 > scores(after)["external"]["C3"]["auc"]["mean"]
    assert scores(after)["external_details"]["B2"]["unfamiliar"] >= 1


def test_a_patient_is_never_on_both_sides(study, uncharted):
    second = f"{patient(0)}-01Z-00-DX2"
    write_bag(f"sharp/{second}.h5", np.ones((4, 16), np.float32))
    shutil.copy(f"sharp/{slide(1)}.h5", f"sharp/{slide(63)}.h5")
    wsi_pipeline.import_features("sharp", "sharp")
    abroad = [second, *map(slide, range(56, 64))]
    lines = [f"{name},abroad,{'ab'[i % 2]}" for i, name in enumerate(abroad)]
    Path("abroad.csv").write_text("\n".join(["slide_id,cohort,label", *lines]))
    write_table(change=lambda i, row: row | {"label": ""} if i >= 56 else row)
    flags = QUICK | {"labels": ["cohort.csv", "abroad.csv"], "target": "label"}
    result = wsi_pipeline.train(**flags, holdout="cohort=abroad", final=True)
    assert {row["slide_id"] for row in rows(result.runs[0] / "predictions.csv")} == set(map(slide, range(2, 56)))
    external = rows(result.runs[0] / "external_predictions.csv")
    assert {row["slide_id"]: row["seen_in_training"] for row in external} == dict.fromkeys(abroad, "0")
    assert scores(result)["external_details"]["abroad"]["patients"] == 9
    assert "abroad has 9 slides" in (result.runs[0] / "final/README.md").read_text()


def test_held_out_patients_can_be_explained_and_forgotten(study, uncharted):
    held = wsi_pipeline.train(**QUICK, target="label", holdout=["site=D4", f"case_id={patient(60)}"], name="held")
    assert patient(60) not in (held.runs[0] / "model/model.json").read_text()
    assert [state.status for state in wsi_pipeline.explain(slide(60), name="held").slides] == ["done"]
    apart = wsi_pipeline.train(**QUICK, target="label", where="site!=D4", name="apart")
    wsi_pipeline.forget([slide(60)], yes=True)
    assert not held.runs[0].exists()
    assert (apart.runs[0] / "model").exists()  # It has the same weights, which never saw the slide.


@pytest.mark.parametrize(
    ("holdout", "message"),
    [
        ("site=Z9", "--holdout: no row"),
        ("hospital=A1", "--holdout: there is no column"),
        ("site", "--holdout site: write it as"),
        ([f"site={site}" for site in SITES], "no slide to train on"),
        ("label=b", "Held-out b: The table has classes that the model never saw"),
    ],
)
def test_a_holdout_that_cannot_be_is_refused(study, holdout, message):
    with pytest.raises(UsageError, match=message):
        wsi_pipeline.train(**QUICK, target="label", holdout=holdout)


def test_the_site_check_finds_a_model_that_only_knows_the_hospital(study, uncharted):
    write_table(change=lambda i, row: row | {"label": "ab"[(i // 16 % 2) ^ (i % 8 == 0)]})
    flags = QUICK | {"features": "blunt1", "target": "label", "folds": 4}
    plain = wsi_pipeline.train(**flags)
    check = scores(plain)["site_check"]
    assert check["site_auc"] > 0.95
    assert check["by_patient"] == pytest.approx(plain.metrics["auc"]["mean"])
    assert check["by_patient"] > check["by_site"] + 0.1
    assert len({row["fold"] for row in rows(plain.runs[0] / "predictions.csv") if row["site"] == "A1"}) == 4
    by_site = wsi_pipeline.train(**flags, site_column="site", name="by-site")
    assert check["by_site"] == pytest.approx(by_site.metrics["auc"]["mean"])

    write_table(change=lambda i, row: row | {"label": "ab"[i // 16 % 2]})
    assert scores(wsi_pipeline.train(**flags))["site_check"]["by_site"] is None


def test_feature_sets_are_paired_on_the_patients_that_both_have(study, uncharted):
    result = wsi_pipeline.compare(**QUICK | FLAGGING | {"features": ["sharp", "blunt1"]}, holdout="site=D4")
    table = {(row["model"], row["metric"]): row for row in rows(result.runs[0] / "comparison.csv")}
    assert float(table["blunt1-linear", "auc"]["difference_ci_high"]) < 0
    for run in result.runs[1:]:
        own = json.loads((run / "metrics.json").read_text())
        assert float(table[run.name, "specificity"]["mean"]) == pytest.approx(own["metrics"]["specificity"]["mean"])
        assert own["external_details"]["D4"]["patients"] == 14
    external = rows(result.runs[0] / "external_comparison.csv")
    assert {(row["cohort"], row["model"]) for row in external} == {("D4", "sharp-linear"), ("D4", "blunt1-linear")}
    assert "encoder" in (result.runs[0] / "report.html").read_text().partition('id="feature-sets"')[2][:200]


def test_finished_runs_are_paired_where_their_folds_allow(study, uncharted):
    flags = QUICK | {"target": "label"}
    first = wsi_pipeline.train(**flags, name="first")
    wsi_pipeline.train(**flags | {"features": "blunt1", "folds": None}, splits="first", name="second")
    wsi_pipeline.train(**flags, seed=1, name="redrawn")
    result = wsi_pipeline.compare(runs="first,second")
    assert "on the 62 of its 64 slides" in (result.runs[0] / "report.html").read_text()
    (difference,) = [row for row in rows(result.runs[0] / "comparison.csv") if row["metric"] == "auc" and row["p"]]
    assert float(difference["p"]) < 0.05

    refused = {"first,redrawn": "--splits first", "first": "two or more", "first,compare": "another --name"}
    for runs, message in refused.items():
        with pytest.raises(UsageError, match=message):
            wsi_pipeline.compare(runs=runs)
    with pytest.raises(UsageError, match="no effect beside --runs"):
        wsi_pipeline.compare(runs="first,second", target="marker")
    wsi_pipeline.clean(name="compare", yes=True)
    assert not result.runs[0].exists() and (first.runs[0] / "model").exists()


def test_each_target_of_a_screen_flags_its_own_class(study, uncharted):
    flags = QUICK | {"target": ["label", "marker", "event"], "sensitivity": 0.8}
    result = wsi_pipeline.train(**flags, positive=["pos", "label=a"], holdout="site=D4")
    assert float(rows(result.runs[0] / "screen.csv")[0]["external_D4"]) > 0.7
    flagged = [json.loads((run / "model/model.json").read_text())["extras"].get("positive") for run in result.runs[1:]]
    assert flagged == ["a", "pos", None]
    with pytest.raises(UsageError, match="none of the targets has that class"):
        wsi_pipeline.train(**flags, positive=["pos", "c"])


def test_feature_sets_of_one_encoder_are_listed_by_what_differs(project, tiny):
    wsi_pipeline.extract("slides/s01*", extractor=tiny[1], weights=tiny[3], tile_size=256, settings={"min_tissue": 0.9})
    with pytest.raises(UsageError, match=r"tile\.min_tissue 0\.9, slides 1\)") as refusal:
        wsi_pipeline.train(labels="labels.csv", target="label")
    assert "slides 12)" in str(refusal.value)
