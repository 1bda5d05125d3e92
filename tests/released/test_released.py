"""What a release stored must open, and what it accepted must be accepted. Releases are run from git history."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fixtures import write_small_cohort
from support import cli, rows, start, wait_for

import wsi_pipeline

RELEASES = {"format-1": "132c2934ec7da594a52c3ed97b8063c0dd72bfa3"}
HERE = Path(__file__).parent
STOPPED = ["--labels", "labels.csv", "--target", "label", "--folds", 2, "--epochs", 12, "--name", "stopped"]

pytestmark = pytest.mark.xdist_group("released")


def probe(*arguments, **options):
    command = [sys.executable, HERE / "probe.py", *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout)


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """The environment in which `wsi_pipeline` is the released code."""
    commit, root = RELEASES[request.param], tmp_path_factory.mktemp("release")
    git = ["git", "-C", HERE.parents[1]]
    if subprocess.run([*git, "cat-file", "-e", commit], capture_output=True).returncode:
        pytest.skip(f"needs a clone with the history back to {commit[:7]}")
    subprocess.run([*git, "archive", "--output", root / "release.tar.gz", commit], check=True)
    subprocess.run(["tar", "-xf", "release.tar.gz"], cwd=root, check=True)
    package = (root / "pipeline").rename(root / "wsi_pipeline")
    for name in ("stages", "workflows"):
        (root / name).rename(package / name)
    return os.environ | {"PYTHONPATH": str(root)}


@pytest.fixture(scope="module")
def written(release, training_flags, tmp_path_factory):
    """A folder in which the release finished one run and was killed in another."""
    folder = tmp_path_factory.mktemp("written")
    write_small_cohort(folder, 6)
    cli("run", "slides", *training_flags, "--epochs", 2, cwd=folder, env=release)
    job = start("train", *STOPPED, cwd=folder, env=release)
    wait_for(lambda: list(folder.glob("wsi-out/checkpoints/*/fold-0.checkpoint")), job)
    os.killpg(job.pid, signal.SIGKILL)
    job.communicate()
    return folder


@pytest.fixture
def inherited(written, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(written, tmp_path / "inherited"))


def test_slides_and_folds_are_still_cached(inherited, training_flags):
    errors = cli("run", "slides", *training_flags, "--epochs", 2).stderr
    assert "0 computed, 6 cached" in errors and "0 computed, 3 cached" in errors


def test_a_checkpoint_still_resumes(inherited):
    assert "fold 0: resuming after epoch" in cli("train", *STOPPED).stderr


def test_a_model_still_gives_its_predictions_and_explains_them(inherited):
    (run,) = wsi_pipeline.predict(model="wsi-out/runs/deltamil/model").runs
    by_fold = json.loads((run / "run.json").read_text())["parts"][0]["fold_outputs"]
    then = rows("wsi-out/runs/deltamil/predictions.csv")
    now = [by_fold[int(row["fold"])][index][0] for index, row in enumerate(then)]
    np.testing.assert_allclose(now, [float(row["p_dark"]) for row in then], atol=1e-6)
    assert not wsi_pipeline.explain("s00", name="deltamil").failed


def test_names_and_every_aggregators_weights_keep_their_meaning(release, tmp_path):
    then, now = probe(tmp_path, env=release), probe(tmp_path)
    assert then["code"].startswith(release["PYTHONPATH"]) and now["code"] != then["code"]
    assert set(then["names"]) - set(now["names"]) == set()
    for aggregator, logits in then["logits"].items():
        np.testing.assert_allclose(now["logits"][aggregator], logits, atol=1e-4, err_msg=aggregator)
