"""Whole studies on the TCGA panel, checked against the libraries on the written predictions."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from lifelines import CoxPHFitter
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score
from support import cli, rows, write_bags
from torchsurv.metrics.auc import Auc
from torchsurv.metrics.brier_score import BrierScore
from torchsurv.stats.ipcw import get_ipcw

import wsi_pipeline

pytestmark = [pytest.mark.usefixtures("here", "inline"), pytest.mark.xdist_group("study")]
SURVIVAL = {"time": "survival_months", "censored": "censorship"}


@pytest.fixture(scope="module")
def panel(data, tmp_path_factory):
    """The flags for one of its tables."""
    out = tmp_path_factory.mktemp("tcga")
    wsi_pipeline.import_features(data / "tcga/features", "hipt", out=out)
    common = {"out": out, "aggregator": "linear", "fold_column": "fold"}
    return lambda name: common | {"labels": data / f"tcga/panel/{name}.csv"}


@pytest.fixture(autouse=True)
def no_site_check(monkeypatch):
    """It costs several times a `linear` training, and test_external.py has it."""
    monkeypatch.setattr("wsi_pipeline.models.training.training_run.site_check", lambda *_: None)


def scores_of(result):
    return json.loads((result.runs[0] / "metrics.json").read_text())


def test_the_kirc_study(panel):
    result = wsi_pipeline.train(
        covariates="age,stage,grade", horizons=[36], subgroups="sex", **SURVIVAL, **panel("kirc")
    )
    (run,), scores = result.runs, scores_of(result)
    slides, clinical, both = (each["c_index"] for each in (*scores["parts"].values(), scores["metrics"]))
    assert slides["ci95"][0] > 0.5 and clinical["mean"] >= 0.735 and both["mean"] >= 0.76
    assert scores["gain"]["over_covariates"]["c_index"]["mean"] == pytest.approx(both["mean"] - clinical["mean"])
    assert sum(group["patients"] for group in scores["subgroups"].values()) == 479

    table = pd.read_csv(run / "predictions.csv")
    terms = table[["slides_score", "covariate_age", "covariate_stage", "covariate_grade", "time", "event"]]
    cox, effects = CoxPHFitter().fit(terms.fillna(terms.median()), "time", "event"), pd.read_csv(run / "effects.csv")
    assert list(effects["term"]) == ["slides", "age", "stage", "grade"]
    np.testing.assert_allclose(effects["ratio"], cox.hazard_ratios_, rtol=1e-4)
    np.testing.assert_allclose(
        np.log(effects["ci_high"] / effects["ratio"]), 1.96 * cox.standard_errors_ * [1.5, 1, 1, 1], rtol=1e-3
    )
    for number, (_, fold) in enumerate(table.groupby("fold")):
        event, time, at = (
            torch.tensor(fold["event"].to_numpy(bool)),
            torch.tensor(fold["time"].to_numpy("f4")),
            torch.tensor([36.0]),
        )
        weights = {"new_time": at, "weight": get_ipcw(event, time), "weight_new_time": get_ipcw(event, time, at)}
        for name, metric, column in (("auc_36", Auc(), "risk"), ("brier_36", BrierScore(), "survival_36")):
            theirs = metric(torch.tensor(fold[[column]].to_numpy("f4")), event, time, **weights)
            assert scores["metrics"][name]["folds"][number] == pytest.approx(float(theirs), abs=2e-3)

    drawn = sorted(path.stem for path in run.glob("figures/*.svg"))
    assert {"effects", "kaplan_meier", "parts", "subgroups"} <= set(drawn) and all(
        rows(run / f"figures/{name}.csv") for name in drawn
    )
    assert "Number at risk" in "".join(ElementTree.parse(run / "figures/kaplan_meier.svg").getroot().itertext())
    assert sum(int(row["at_risk"]) for row in rows(run / "figures/kaplan_meier.csv") if float(row["time"]) == 0) == 479
    assert {"characteristic": "stage", "level": "4", "value": "76 (16%)"} in rows(run / "figures/cohort.csv")
    assert "log-rank test with that correction" in (run / "report.html").read_text()


def test_a_screen_finds_the_real_targets_and_lists_the_rest(panel):
    table = pd.read_csv(panel("brca")["labels"])
    dealt = dict(
        zip(
            patients := table["case_id"].unique(), np.random.default_rng(0).integers(2, size=len(patients)), strict=True
        )
    )
    table.assign(random=table["case_id"].map(dealt), rare=table.index < 3).to_csv("labels.csv")
    study = panel("brca") | {"labels": "labels.csv"}
    wsi_pipeline.train(name="s", target=["er", "TP53", "random", "rare"], **study)
    found = {row["target"]: row for row in rows(panel("brca")["out"] / "runs/s/screen.csv")}
    assert [name for name, row in found.items() if float(row["q"] or 1) < 0.01] == ["er", "TP53"]
    assert (
        "Indeterminate" in found["er"]["note"] and "Too few cases" in found["rare"]["note"] and not found["rare"]["p"]
    )
    assert int(found["er"]["slides"]) == table["er"].isin(["Positive", "Negative"]).sum()
    assert (panel("brca")["out"] / "runs/s/figures/screen.svg").exists()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in study.items()]
    cli("train", *flags, "--target=er", "--target=ER2", status=2)


def test_an_operating_point_holds_on_held_out_patients(panel):
    result = wsi_pipeline.train(target="subtype", positive="ILC", sensitivity=0.9, name="point", **panel("brca"))
    table = result.predictions
    figures = result.runs[0] / "figures"
    assert {row["series"] for row in rows(figures / "precision_recall.csv")} == {"ILC"}
    assert (
        sum(int(row["count"]) for row in rows(figures / "confusion.csv") if row["predicted"] == "ILC")
        == table["flagged"].sum()
    )
    truth, flagged = table["label"] == "ILC", table["flagged"] == 1
    assert 0.85 <= flagged[truth].mean() <= 0.97
    expected = [flagged[truth].mean(), 1 - flagged[~truth].mean(), truth[flagged].mean(), 1 - truth[~flagged].mean()]
    for name, value in zip(("sensitivity", "specificity", "ppv", "npv"), expected, strict=True):
        assert result.metrics[name]["ci95"][0] < result.metrics[name]["mean"] == pytest.approx(value)
    result = wsi_pipeline.train(target="subtype", positive="ILC", specificity=0.8, name="point", **panel("brca"))
    assert result.metrics["specificity"]["mean"] == pytest.approx(0.8, abs=0.04)


def test_grades_are_scored_by_quadratic_kappa(panel):
    result = wsi_pipeline.train(target="grade", task="ordinal", name="grade", **panel("kirc"))
    folds = result.predictions.groupby("fold")
    theirs = [
        cohen_kappa_score(f["label"], f["prediction"], labels=["G1", "G2", "G3", "G4"], weights="quadratic")
        for _, f in folds
    ]
    assert result.metrics["kappa"]["folds"] == pytest.approx(theirs) and result.metrics["kappa"]["ci95"][0] > 0.2


@pytest.mark.parametrize(
    "outcome",
    [
        {"target": "label", "positive": "b", "sensitivity": 0.8},
        {"target": "grade", "task": "ordinal"},
        {"target": "months", "task": "regression"},
        {"time": "months", "event": "event", "horizons": "50"},
    ],
    ids=["classes", "grades", "values", "survival"],
)
def test_a_network_with_covariates_predicts_new_patients_from_their_table(outcome, capsys, uncharted):
    rng = np.random.default_rng(0)
    for folder, count in (("bags", 60), ("new", 6)):
        bags, table = write_bags(folder, count, count, folder), pd.read_csv(f"{folder}.csv")
        table["label"] = np.where(rng.random(count) < 0.25, "a", table["label"])
        sex, grade = rng.choice(["F", "M", ""], count), rng.choice(["low", "high", "intermediate"], count)
        table.assign(age=table["months"] + rng.normal(0, 25, count).round(), sex=sex, grade=grade).to_csv(
            f"{folder}.csv"
        )
        wsi_pipeline.import_features(folder, "f", out=f"{folder}-out")
    flags = {"labels": "bags.csv", "out": "bags-out", "aggregator": "abmil", "folds": 3, "epochs": 2} | outcome
    alone, result = wsi_pipeline.train(**flags), wsi_pipeline.train(covariates=["age", "sex"], **flags)
    said, (metric, *_) = capsys.readouterr().err, result.metrics
    assert "0 computed, 3 cached" in said and "Covariate sex: categories F" in said and "gives away" not in said
    assert scores_of(result)["parts"]["slides"][metric] == alone.metrics[metric]
    assert not wsi_pipeline.explain("bags01", retention=True, out="bags-out", name="abmil").failed
    if "positive" in outcome:
        table = result.predictions
        design = pd.get_dummies(table[["slides_score_b", "covariate_age", "covariate_sex"]], dtype=float)
        theirs = np.exp(LogisticRegression(C=1e9, tol=1e-9, max_iter=999).fit(design, table["label"]).coef_[0, :2])
        assert pd.read_csv(result.runs[0] / "effects.csv")["ratio"][:2].tolist() == pytest.approx(theirs, rel=1e-3)

    model = shutil.copytree(result.runs[0] / "model", "model")
    pd.read_csv("new.csv")[["case_id", "slide_id", "sex", "age"]].to_csv("unlabelled.csv")
    new = wsi_pipeline.predict(model=model, labels="unlabelled.csv", out="new-out").predictions.iloc[0]
    given = {"age": new["covariate_age"], "sex": new["covariate_sex"]}
    loaded = wsi_pipeline.load_model(model)
    ours, older = (loaded.predict(bags["new00"], covariates=given | change) for change in ({}, {"age": 150}))
    assert ours == pytest.approx(new[list(ours)].to_dict()) and ours != older
    assert ("flagged" in ours) == ("positive" in outcome) and ("survival_50" in ours) == ("horizons" in outcome)
    assert wsi_pipeline.predict(model=model, labels="new.csv", out="new-out").metrics
    with pytest.raises(wsi_pipeline.UsageError, match="takes covariates"):
        wsi_pipeline.predict(model=model, out="new-out")


@pytest.mark.parametrize("column", ["vital_status", "days_to_death"])
def test_a_covariate_that_gives_away_the_outcome_is_named(panel, capsys, column, uncharted):
    table = pd.read_csv(panel("luad")["labels"])
    dead = table["censorship"] == 0
    table.assign(
        vital_status=np.where(dead, "Dead", "Alive"), days_to_death=30 * table["survival_months"][dead]
    ).to_csv("t.csv")
    wsi_pipeline.train(
        covariates=["stage", column], name="leak", **SURVIVAL, **panel("luad") | {"labels": Path("t.csv")}
    )
    said = capsys.readouterr().err
    assert f"'{column}' gives away the outcome" in said and "'stage' gives away" not in said
