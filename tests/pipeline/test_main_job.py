"""The main job from the command line, for each task. `.ci/versions` runs this on the oldest and newest libraries."""

import json
from pathlib import Path

import pytest
from support import cli, rows, write_bags
from viewing import ask, serve


def test_slides_go_to_a_model_that_predicts_and_explains(project):
    assert "predict" in cli("--help").stdout and "--extractor" in cli("run", "--help").stdout
    cli("predict", "slides/s00.svs", "--model", "wsi-out/runs/deltamil/model", "--name", "new")
    assert [row["prediction"] for row in rows("wsi-out/runs/new/predictions.csv")] == ["pale"]
    cli("explain", "s00", "--name", "deltamil")
    assert rows("wsi-out/runs/deltamil/attention/s00.csv")
    with serve("wsi-out", "slides") as address:
        assert len(ask(address, "/api/cohort?run=deltamil").json["slides"]) == 12


@pytest.mark.parametrize(("outcome", "metric"), [("--target label", "auc"), ("--time months --event event", "c_index")])
def test_a_comparison_with_covariates(here, outcome, metric):
    write_bags("bags", 24)
    header, *lines = Path("bags.csv").read_text().splitlines()
    Path("bags.csv").write_text("\n".join([f"{header},age", *(f"{line},{50 + i % 7}" for i, line in enumerate(lines))]))
    cli("import", "bags", "--as", "f", "--encoder", "e")
    cli(
        "compare",
        *f"--labels bags.csv {outcome} --aggregators linear,mean --covariates age --folds 2 --epochs 2".split(),
    )
    assert json.loads(Path("wsi-out/runs/linear/metrics.json").read_text())["metrics"][metric]["mean"] > 0.6
