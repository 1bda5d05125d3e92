"""What a release stored opens whole, gives the same predictions, and is not computed again."""

import base64
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zarr
from fixtures import tissue_pixels, write_small_cohort
from slide_files import write_ome
from support import cli, rot, rows, stores, wait_for, write_bag
from viewing import ask, serve

import wsi_pipeline
from wsi_pipeline import upgrade
from wsi_pipeline.runner import folder as folder_module

TRAINING = {"labels": "labels.csv", "target": "label", "folds": 2}
MODEL = "wsi-out/runs/deltamil/model"

pytestmark = pytest.mark.usefixtures("inline", "uncharted")


@pytest.fixture(scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(f"format-{n}")) for n in (1, 2)])
def format(request):
    return request.param


@pytest.fixture(scope="module")
def written(format, checkout, once, tiny):
    """What write_folder.py leaves under the release. Not to be changed."""

    def fill(folder):
        write_small_cohort(folder, 6)
        rng = np.random.default_rng(0)
        for index in range(6):
            write_bag(folder / f"bags/s{index:02}.h5", rng.normal(size=(6, 16)).astype(np.float32), step=256)
        shutil.copy(folder / "labels.csv", folder / "bags.csv")
        command = [sys.executable, Path(__file__).with_name("write_folder.py"), tiny[1], tiny[3]]
        environment = os.environ | {"PYTHONPATH": str(checkout(format))}
        with (folder / "log").open("w") as log:
            job = subprocess.Popen(command, cwd=folder, env=environment, stderr=log, start_new_session=True)
        stopped = "wsi-out/checkpoints/*/fold-0.checkpoint"
        try:
            wait_for(lambda: job.poll() is not None or ((folder / "imported").exists() and list(folder.glob(stopped))))
            assert job.poll() is None, (folder / "log").read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
        job.wait()
        assert json.loads((folder / MODEL / "model.json").read_text())["format"] == format

    return once(f"written-{format}", fill)


@pytest.fixture
def inherited(written, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(written, tmp_path / "inherited", ignore=shutil.ignore_patterns("imported")))


@pytest.fixture
def encoder(tiny):
    return {"extractor": tiny[1], "weights": tiny[3], "tile_size": 256}


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and ".locks" not in path.parts]
    return {path.relative_to(folder): path.read_bytes() for path in files}


def encoded_by_the_last_job(out="wsi-out"):
    return json.loads(max(Path(out, "jobs").glob("2*.json")).read_text())["slides"].get("encoded", 0)


def assert_predicts_as_it_did(run, out, column="p_dark"):
    """Each slide's prediction was made by the fold that held it out."""
    (now,) = wsi_pipeline.predict(model=run / "model", out=out, name=f"again-{run.name}").runs
    by_fold = json.loads((now / "run.json").read_text())["parts"][0]["fold_outputs"]
    then = rows(run / "predictions.csv")
    again = [by_fold[int(row["fold"])][index][0] for index, row in enumerate(then)]
    np.testing.assert_allclose(again, [float(row[column]) for row in then], atol=1e-4, err_msg=run.name)


def test_a_new_run_encodes_only_tiles_that_were_not_stored(inherited, encoder):
    before = {slide: set(map(tuple, coords)) for slide, (_, coords) in stores("wsi-out").items()}
    for settings in ({}, {"min_tissue": 0.7}):
        result = wsi_pipeline.extract("slides", settings=settings, **encoder)
        bags = wsi_pipeline.open_features("wsi-out", result.features[0].name)
        new_tiles = sum(len(set(map(tuple, bags[slide].coords.tolist())) - before[slide]) for slide in before)
        assert encoded_by_the_last_job() <= new_tiles < sum(map(len, before.values())) / 4


def test_train_takes_the_new_set_only_once_it_has_the_whole_cohort(inherited, encoder):
    old = wsi_pipeline.open_features().name
    (new,) = wsi_pipeline.extract("slides/s01.svs", **encoder).features
    with pytest.raises(wsi_pipeline.UsageError, match=f"lacks 5 slides that {old} has"):
        wsi_pipeline.open_features()
    wsi_pipeline.extract("slides", **encoder)
    assert wsi_pipeline.open_features().name == new.name != old
    assert len(wsi_pipeline.open_features(features=old)) == 6


def test_stores_that_regions_cut_stay_readable_and_lend_their_tiles(inherited, encoder):
    def columns(**flags):
        return sorted(set(wsi_pipeline.open_features("cut", **flags)["s00"].coords[:, 0].tolist()))

    assert columns() == [512, 768]
    ring = [[768, 0], [1024, 0], [1024, 768], [768, 768], [768, 0]]
    Path("folds/s00.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    assert columns(exclude="folds") == [512]

    held = {tuple(corner) for path in Path("cut").rglob("s00.zarr") for corner in zarr.open_array(path / "coords")[:]}
    wsi_pipeline.extract(["slides/s00.svs", "slides/s01.svs"], exclude="folds", out="cut", **encoder)
    assert columns() == [0, 256, 512]
    assert encoded_by_the_last_job("cut") == 12 - len(held)


def test_its_folds_are_still_cached_but_not_their_damage(inherited, capsys):
    rot(f"{MODEL}/fold-1.safetensors")
    wsi_pipeline.train(epochs=2, **TRAINING)
    assert "1 computed, 1 cached" in capsys.readouterr().err


def test_its_run_keeps_its_folds_however_often_its_command_is_repeated(inherited):
    before = {row["slide_id"]: row["fold"] for row in rows("wsi-out/runs/deltamil/predictions.csv")}
    for _ in range(2):
        assert wsi_pipeline.train(epochs=2, **TRAINING).counts["folds"] == (0, 2, 0)
    tested = [row for row in rows("wsi-out/runs/deltamil/splits.csv") if row["part"] == "test"]
    assert {row["slide_id"]: row["fold"] for row in tested} == before


def test_a_checkpoint_still_resumes(inherited, capsys):
    wsi_pipeline.train(name="stopped", epochs=15, settings={"train.min_epochs": 15}, floor_share=0, **TRAINING)
    assert "fold 0: resuming after epoch" in capsys.readouterr().err


def test_its_runs_open_in_every_command(inherited):
    assert {state.status for state in wsi_pipeline.status()} == {"done"}
    assert_predicts_as_it_did(Path(MODEL).parent, "wsi-out")
    assert not wsi_pipeline.explain("s01", name="deltamil", slide_folder="slides").failed
    chart = base64.b64encode(Path("wsi-out/runs/deltamil/retention.png").read_bytes()).decode()
    assert chart in wsi_pipeline.report(name="deltamil").read_text()
    assert wsi_pipeline.report(name="predicted").is_file()
    with serve("wsi-out", "slides") as address:
        assert len(ask(address, "/api/cohort?run=deltamil").json["slides"]) == 6
        assert ask(address, "/api/slides/s00/layers?run=deltamil").json["tissue"]
        assert len(ask(address, "/api/slides/s00/maps?run=deltamil").json["evidence"]) == 2
    wsi_pipeline.clean(name="deltamil", yes=True)
    assert not list(Path("wsi-out/runs/deltamil").glob("attention/*"))


def test_every_aggregators_model_predicts_the_same(written, here, capsys):
    out = Path(shutil.copytree(written / "imported", "out"))
    runs = [path.parent for path in sorted(out.glob("runs/*/model"))]
    assert len(runs) >= 10
    for run in runs:
        assert_predicts_as_it_did(run, out)
    for large in (written / "large").glob("*.npz"):
        then = np.load(large)
        now = wsi_pipeline.load_model(out / "runs" / large.stem).predict(then["features"], then["coords"])
        assert now["p_dark"] == pytest.approx(then["p_dark"], abs=1e-4), large.stem
    assert "querent" in wsi_pipeline.report(out=out, name="compare").read_text()
    wsi_pipeline.import_features(written / "bags", "f", out=out)
    assert "0 imported, 6 cached" in capsys.readouterr().err


def test_opening_changes_no_file_and_can_be_killed_or_done_by_several_jobs_at_once(inherited, monkeypatch):
    before = contents("wsi-out")
    shutil.copytree("wsi-out", "killed")
    with ThreadPoolExecutor(3) as jobs:
        assert len({repr(states) for states in jobs.map(lambda _: wsi_pipeline.status(), range(3))}) == 1
    upgraded = contents("wsi-out")
    assert upgraded.items() > before.items()

    write = folder_module.write_atomic

    def write_and_die(path, content):
        write(path, content)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(folder_module, "write_atomic", write_and_die)
        for _ in upgraded.keys() - before.keys():
            with pytest.raises(KeyboardInterrupt):
                wsi_pipeline.status(out="killed")
    assert contents("killed") == upgraded


def test_a_folder_that_cannot_be_written_still_opens(inherited, monkeypatch):
    def refuse(path, wait):
        raise OSError(errno.EROFS, "Read-only file system")  # Permissions would not stop root.

    before = contents("wsi-out")
    monkeypatch.setattr(folder_module, "locked", refuse)
    assert [state.status for state in wsi_pipeline.status()] == ["done"] * 6
    bags = wsi_pipeline.open_features()
    assert len(bags) == 6 and "p_dark" in wsi_pipeline.load_model(MODEL).predict(*bags["s00"])
    assert contents("wsi-out") == before


def test_a_fault_in_a_migration_stops_the_command_and_replaces_nothing(inherited, monkeypatch):
    before = contents("wsi-out/runs")
    monkeypatch.setitem(upgrade.MIGRATIONS[2], "run", lambda data, path: data["no such field"])
    with pytest.raises(upgrade.UpgradeError, match="cannot be upgraded"):
        wsi_pipeline.train(epochs=2, **TRAINING)
    assert contents("wsi-out/runs").items() >= before.items()


def test_its_model_knows_its_patients(inherited):
    write_small_cohort(Path("more"), 6, 768, 512)
    assert not wsi_pipeline.predict("more/slides", model="wsi-out/runs/deltamil", labels="labels.csv").metrics


def test_results_that_covered_only_a_files_first_scene_are_made_again(here, checkout):
    scan = tissue_pixels(1024, 768)
    write_ome(Path("two.ome.tif"), (scan, "1", 0.5), (scan[::-1], "2", 0.5))
    write_ome(Path("one.ome.tif"), (scan, "1", 0.5), (scan[:99], "label", None))
    cli("tile", ".", "--tile-size", 256, env=os.environ | {"PYTHONPATH": str(checkout(1))})
    one, two = wsi_pipeline.status()
    assert one.tiles > 0 and two.status == "pending"
    one, two = wsi_pipeline.tile(".", tile_size=256).slides
    assert two.tiles == 2 * one.tiles


def test_an_own_encoder_with_local_imports_keeps_its_features_until_one_is_edited(checkout, here, capsys):
    write_small_cohort(Path(), 4, 512, 512)
    Path("enc.py").write_text("from torch import nn\nfrom side import SIDE\ndef build():\n    return SIDE(nn)\n")
    Path("side.py").write_text("SIDE = lambda nn: nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())")
    flags = ["slides", "--extractor", "enc:build", "--tile-size", 256]
    training = ["--labels", "labels.csv", "--target", "label", "--folds", 2, "--aggregator", "linear"]
    cli("run", *flags, *training, env=os.environ | {"PYTHONPATH": str(checkout(2))})

    assert len(wsi_pipeline.predict("slides", model="wsi-out/runs/linear", extractor="enc:build").predictions) == 4
    assert "Encoded" not in capsys.readouterr().err
    Path("side.py").write_text(Path("side.py").read_text().replace("Avg", "Max"))
    wsi_pipeline.extract("slides", extractor="enc:build", tile_size=256)
    assert "Encoded" in capsys.readouterr().err
