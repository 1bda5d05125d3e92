"""Training, screens and `predict` read their tables in one way, and say whom they leave out."""

import shutil
from pathlib import Path

import pytest
from support import rows, write_bags

import wsi_pipeline
from wsi_pipeline.stages.cohort import label_tables

pytestmark = pytest.mark.usefixtures("here", "inline", "uncharted")
QUICK = {"labels": "bags.csv", "folds": 2, "aggregator": "linear"}
PROVEN = "patients that the model never saw"


def rewrite(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.fixture
def bags():
    return write_bags("bags", 16)


def test_an_excluded_slide_is_neither_trained_on_nor_in_a_predicted_bag(bags):
    rewrite("bags.csv", "s01,patient-s01,b,21", "s01,patient-s00,a,40")
    Path("out.csv").write_text("slide_id\ns01\n")
    Path("wsi-pipeline.toml").write_text('exclude_slides = "out.csv"')
    wsi_pipeline.import_features("bags", "f")
    (run,) = wsi_pipeline.train(**QUICK, time="months", event="event").runs
    assert "by --exclude-slides" in (run / "report.html").read_text()

    risks = {}
    for name, flags in {"excluded": {}, "whole": {"exclude_slides": "none"}}.items():
        risks[name] = wsi_pipeline.predict(model=run, labels="bags.csv", **flags).predictions["risk"][0]
    Path("bags/s01.h5").unlink()
    wsi_pipeline.import_features("bags", "f", out="without")
    alone = wsi_pipeline.predict(model=run, labels="bags.csv", out="without").predictions["risk"][0]
    assert risks["excluded"] == pytest.approx(alone) != risks["whole"]


@pytest.mark.parametrize(("header", "claimed"), [("case_id", True), ("Patient ID", True), ("note", False)])
def test_the_heading_claims_unseen_patients_only_where_they_are_known(bags, capsys, header, claimed):
    rewrite("bags.csv", "case_id", header)
    wsi_pipeline.import_features("bags", "f")
    wsi_pipeline.train(**QUICK, target="label")
    assert (PROVEN in capsys.readouterr().err) == claimed


def test_identical_slides_share_a_fold(bags):
    for number in range(8):
        shutil.copy(f"bags/s{number:02}.h5", f"bags/s{number + 8:02}.h5")
    wsi_pipeline.import_features("bags", "f")
    folds = list(wsi_pipeline.train(**QUICK, target="label").predictions["fold"])
    assert folds[:8] == folds[8:]


def test_predict_knows_training_patients_by_the_models_column_in_any_spelling(bags, capsys):
    write_bags("new", 4, seed=1, prefix="n")
    for name, slides, ending in (("bags", bags, ""), ("new", ["n00", "n01", "n02", "n03"], ".0")):
        lines = [f"{slide},{name}{row},{114 + row}{ending},{'ab'[row % 2]}" for row, slide in enumerate(slides)]
        Path(f"{name}.csv").write_text("\n".join(["slide_id,case_id,who,label", *lines]))
        wsi_pipeline.import_features(name, name, encoder="e")
    rewrite("new.csv", "117.0", "999")
    (run,) = wsi_pipeline.train(**QUICK, features="bags", target="label", patient_column="who").runs
    predicted = wsi_pipeline.predict(model=run, features="new", labels="new.csv").predictions
    assert list(predicted["seen_in_training"]) == [1, 1, 1, 0]


def test_an_unusable_covariate_is_marked_in_its_row_and_changes_nothing(bags):
    wsi_pipeline.import_features("bags", "f")
    (run,) = wsi_pipeline.train(**QUICK, target="label", covariates="months").runs
    model = wsi_pipeline.load_model(run)
    in_days, missing = (model.predict(bags["s00"], covariates={"months": value}) for value in (1217, None))
    assert in_days["p_a"] == missing["p_a"] and "months 1217 is far outside" in in_days["covariate_note"]
    rewrite("bags.csv", ",a,40,", ",a,1217,")
    (predicted,) = wsi_pipeline.predict(model=run, labels="bags.csv").runs
    assert [bool(row["covariate_note"]) for row in rows(predicted / "predictions.csv")] == [True] + [False] * 15


def test_a_screen_reads_its_table_once_and_gives_each_warning_once(bags, monkeypatch, capsys):
    lines = [f"{slide},{'ab'[row % 2]},{'ab'[row // 8]},{'ab'[row // 2 % 2]}" for row, slide in enumerate(bags)]
    Path("bags.csv").write_text("\n".join(["slide_id,x,y,z", *lines, "absent,a,a,a"]))
    wsi_pipeline.import_features("bags", "f")
    opened = []
    read_table = label_tables.read_table
    monkeypatch.setattr(
        label_tables, "read_table", lambda path, *a, **k: opened.append(path) or read_table(path, *a, **k)
    )
    result = wsi_pipeline.train(**QUICK, target=["x", "y", "z"])
    said = capsys.readouterr().err
    assert len(opened) == 1 and result.counts["folds"] == (6, 0, 0)
    assert said.count("No patient is named") == said.count("labelled but with no features") == 1
