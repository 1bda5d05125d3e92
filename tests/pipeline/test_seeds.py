"""`train --seeds`, and the p-value of a run."""

import json
import os
from pathlib import Path

import pytest
from support import rows, write_bags

import wsi_pipeline

pytestmark = pytest.mark.usefixtures("here", "inline", "uncharted")
FLAGS = {"labels": "bags.csv", "target": "label", "aggregator": "linear", "folds": 2}


@pytest.fixture(autouse=True)
def bags(here):
    write_bags("bags", 16)
    wsi_pipeline.import_features("bags", "f")


def test_seeds_are_runs_of_their_own_and_are_scored_together():
    single = wsi_pipeline.train(**FLAGS, seed=1, name="single")
    assert single.metrics["auc"]["p"] == 0.001
    result = wsi_pipeline.train(**FLAGS, seeds="0,1")
    assert [run.name for run in result.runs] == ["linear", "linear-seed0", "linear-seed1"]
    assert result.counts["folds"] == (2, 2, 0)

    together, *own = (json.loads((run / "metrics.json").read_text())["metrics"]["auc"] for run in result.runs)
    assert together == result.metrics["auc"] and together["folds"] == own[0]["folds"] + own[1]["folds"]
    assert together["ci95"] == pytest.approx(single.metrics["auc"]["ci95"])  # Seeds add no patients.
    assert together["p"] == 0.001
    assert [row["seed"] for row in rows(result.runs[0] / "predictions.csv")] == ["0"] * 16 + ["1"] * 16
    assert "repeated with 2 seeds" in (result.runs[0] / "report.html").read_text()
    assert wsi_pipeline.runs().set_index("name").loc["linear", "test_score"] == together["mean"]

    wsi_pipeline.clean(name="linear", yes=True)
    assert os.listdir("wsi-out/runs") == ["single"]


def test_forgetting_a_slide_takes_the_seeds_and_their_summary():
    wsi_pipeline.train(**FLAGS, seeds="0,1")
    wsi_pipeline.forget(["s03"], yes=True)
    assert not list(Path("wsi-out/runs").iterdir())


def test_a_config_files_seeds_are_for_compare_and_a_screen_takes_none():
    Path("wsi-pipeline.toml").write_text("[compare]\nseeds = [0, 1]\n")
    assert [run.name for run in wsi_pipeline.train(**FLAGS).runs] == ["linear"]
    with pytest.raises(wsi_pipeline.UsageError, match="one target"):
        wsi_pipeline.train(**FLAGS | {"target": ["label", "event"]}, seeds="0,1")
