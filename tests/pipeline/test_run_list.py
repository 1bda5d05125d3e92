"""The list of runs, what differs between two, and removing several."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import write_bags

import wsi_pipeline

pytestmark = pytest.mark.usefixtures("here", "inline", "uncharted")
LINEAR = {"labels": "bags.csv", "target": "label", "folds": 2, "aggregator": "linear"}


@pytest.fixture(autouse=True)
def imported(here):
    write_bags("bags", 16)
    wsi_pipeline.import_features("bags", "f")


def test_runs_are_ranked_by_validation_and_show_the_settings_that_differ(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    Path("noise.csv").write_text(
        "slide_id,case_id,label\n" + "".join(f"s{i:02},p{i},{'ab'[i // 2 % 2]}\n" for i in range(16))
    )
    wsi_pipeline.train(name="a-noise", validation_share=0.5, **LINEAR | {"labels": "noise.csv"})
    signal = wsi_pipeline.train(name="b-signal", validation_share=0.5, seed=1, **LINEAR)
    listed = wsi_pipeline.runs()
    assert list(listed["name"]) == ["b-signal", "a-noise"]
    assert list(listed["train.seed"]) == [1, 0] and "split.folds" not in listed
    assert listed["validation_score"][0] == 1 > listed["validation_score"][1]
    assert listed["test_score"][0] == signal.metrics["auc"]["mean"]
    assert set(listed["slurm_job"]) == {"77"}

    shutil.rmtree("wsi-out/runs/a-noise/.derived")
    assert wsi_pipeline.runs().equals(listed)
    command = [sys.executable, "-X", "importtime", "-m", "wsi_pipeline", "runs", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [run["name"] for run in json.loads(done.stdout)["runs"]] == list(listed["name"])
    assert " torch\n" not in done.stderr


def test_a_linear_model_is_listed_without_a_networks_settings():
    wsi_pipeline.train(**LINEAR)
    for rate in (0.001, 0.002):
        network = LINEAR | {"aggregator": "mean", "epochs": 1, "name": f"mean-{rate}"}
        wsi_pipeline.train(settings={"train.learning_rate": rate}, **network)
    rates = wsi_pipeline.runs().set_index("name")["train.learning_rate"]
    assert rates.dropna().to_dict() == {"mean-0.001": 0.001, "mean-0.002": 0.002}


def test_training_again_and_runs_name_the_same_changes(capsys):
    wsi_pipeline.train(**LINEAR)
    table = Path("bags.csv").read_text().replace("patient-s02,a", "patient-s02,b")
    Path("bags.csv").write_text(table.rpartition("\n")[0])
    wsi_pipeline.train(**LINEAR)
    said = capsys.readouterr().err
    assert "1 changed: s02 (a → b)" in said and "1 no longer used: s15" in said
    (earlier,) = set(os.listdir("wsi-out/runs")) - {"linear"}
    found = wsi_pipeline.runs(earlier, "linear").query("kind != 'fold'")
    assert list(zip(found["kind"], found["name"], strict=True)) == [("slide", "s15"), ("label", "s02")]
    shutil.copytree("wsi-out", "lab")
    assert wsi_pipeline.runs(f"lab/runs/{earlier}/", "linear").equals(wsi_pipeline.runs(earlier, "linear"))
    with pytest.raises(wsi_pipeline.UsageError, match="is no run"):
        wsi_pipeline.runs("lab/features", "linear")


def test_clean_takes_a_pattern_and_the_members_that_no_other_comparison_needs():
    shared = {"labels": "bags.csv", "target": "label", "folds": 2, "aggregators": "linear"}
    wsi_pipeline.compare(**shared)
    wsi_pipeline.compare(name="old", **shared)
    shutil.copytree("wsi-out/runs/compare", "wsi-out/runs/copy")
    wsi_pipeline.clean(name="old", yes=True)
    wsi_pipeline.clean(name="comp*", yes=True)
    assert sorted(os.listdir("wsi-out/runs")) == ["copy", "linear"]
    with pytest.raises(wsi_pipeline.UsageError, match="no run called"):
        wsi_pipeline.clean(name="z*", yes=True)
