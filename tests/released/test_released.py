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
from fixtures import tissue_pixels, write_small_cohort
from slide_files import write_ome
from support import cli, rot, rows, start, wait_for
from viewing import ask, serve

import wsi_pipeline
from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS

RELEASES = {"format-1": "8eaec558f628741cb7fe10153160c2c6850f90f0"}
HERE = Path(__file__).parent
STOPPED = ["--labels", "labels.csv", "--target", "label", "--folds", 2, "--epochs", 12, "--name", "stopped"]
EVERY = ["--labels", "labels.csv", "--target", "label", "--folds", 2, "--epochs", 1]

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
    """A folder in which the release finished one run, was killed in another, and compared every aggregator."""
    folder = tmp_path_factory.mktemp("written")
    write_small_cohort(folder, 6)
    cli("run", "slides", *training_flags, "--epochs", 2, cwd=folder, env=release)
    cli("export", "theirs", "--format", "trident", cwd=folder, env=release)
    cli("import", "theirs", "--as", "f", "--out", "imported", cwd=folder, env=release)
    cli("compare", "--aggregators", "all", *EVERY, "--out", "imported", cwd=folder, env=release)
    job = start("train", *STOPPED, cwd=folder, env=release)
    wait_for(lambda: list(folder.glob("wsi-out/checkpoints/*/fold-0.checkpoint")), job)
    os.killpg(job.pid, signal.SIGKILL)
    job.communicate()
    return folder


@pytest.fixture
def inherited(written, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(written, tmp_path / "inherited", ignore=shutil.ignore_patterns("imported")))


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


def test_every_aggregators_model_predicts_the_same(written, inline, here):
    out = shutil.copytree(written / "imported/features", "out/features").rpartition("/")[0]
    for aggregator in set(AGGREGATORS) & set(os.listdir(written / "imported/runs")):
        (run,) = wsi_pipeline.predict(model=written / "imported/runs" / aggregator, out=out, name=aggregator).runs
        by_fold = json.loads((run / "run.json").read_text())["parts"][0]["fold_outputs"]
        then = rows(written / "imported/runs" / aggregator / "predictions.csv")
        now = [by_fold[int(row["fold"])][index][0] for index, row in enumerate(then)]
        np.testing.assert_allclose(now, [float(row["p_dark"]) for row in then], atol=1e-4, err_msg=aggregator)
    assert len(os.listdir("out/runs")) == len(os.listdir(written / "imported/runs")) - 1


def test_imported_bags_and_a_comparisons_folds_are_still_cached(written, monkeypatch):
    monkeypatch.chdir(written)
    assert "0 imported, 6 cached" in cli("import", "theirs", "--as", "f", "--out", "imported").stderr
    assert "0 computed, 2 cached" in cli("train", *EVERY, "--aggregator", "max", "--out", "imported").stderr
    assert "querent" in wsi_pipeline.report(out="imported", name="compare").read_text()


def test_its_stores_lend_their_tiles_and_its_damage_is_not_copied_on(inherited, training_flags):
    rot("wsi-out/runs/deltamil/model/fold-1.safetensors")
    assert "1 computed, 2 cached" in cli("run", "slides", *training_flags, "--epochs", 2).stderr
    assert "Encoded" not in cli("extract", "slides", *training_flags[8:], "--set", "min_tissue=0.7").stderr


def test_its_model_knows_its_patients_beside_its_run_and_says_so_where_it_cannot(inherited, inline, capsys):
    write_small_cohort(Path("more"), 6, 768, 512)
    shutil.copytree("wsi-out/runs/deltamil/model", "alone")
    assert not wsi_pipeline.predict("more/slides", model="wsi-out/runs/deltamil", labels="labels.csv").metrics
    assert wsi_pipeline.predict("more/slides", model="alone", labels="labels.csv").metrics
    assert "may be in training: this model holds no ids" in capsys.readouterr().err


def test_a_program_written_against_it_runs_unchanged(release, tiny, tmp_path):
    found = []
    for name, env in {"then": release, "now": None}.items():
        write_small_cohort(tmp_path / name, 6, 512, 512)
        program = [sys.executable, HERE / "program.py"]
        found.append(
            json.loads(cli(tiny[1], tiny[3], prefix=program, cwd=tmp_path / name, env=env).stdout.splitlines()[-1])
        )
    assert found[0] == found[1]


def test_names_and_every_aggregators_weights_keep_their_meaning(release, tmp_path):
    then, now = probe(tmp_path, env=release), probe(tmp_path)
    assert then["code"].startswith(release["PYTHONPATH"]) and now["code"] != then["code"]
    assert set(then["names"]) - set(now["names"]) == set()
    for aggregator, logits in then["logits"].items():
        np.testing.assert_allclose(now["logits"][aggregator], logits, atol=1e-4, err_msg=aggregator)


def test_the_releases_results_of_a_first_scene_no_longer_count(here, inline, release, capsys):
    scan = tissue_pixels(1024, 768)
    write_ome(Path("two.ome.tif"), (scan, "1", 0.5), (scan[::-1], "2", 0.5))
    write_ome(Path("one.ome.tif"), (scan, "1", 0.5), (scan[:99], "label", None))
    cli("tile", ".", "--tile-size", 256, env=release)
    one, two = wsi_pipeline.status()
    assert one.tiles > 0 and two.status == "pending"
    assert [slide.tiles for slide in wsi_pipeline.tile(".", tile_size=256).slides] == [one.tiles, 2 * one.tiles]
    said = capsys.readouterr().err
    assert said.count("only the first image") == 1 and "1 computed, 1 cached" in said


def test_the_viewer_opens_its_run(inherited):
    with serve("wsi-out", "slides") as address:
        assert len(ask(address, "/api/cohort?run=deltamil").json["slides"]) == 6
        assert ask(address, "/api/slides/s00/layers?run=deltamil").json["tissue"]
        assert len(ask(address, "/api/slides/s00/maps?run=deltamil").json["evidence"]) == 2
