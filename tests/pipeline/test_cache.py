import json
import os
import shutil
from pathlib import Path

import pytest
from fixtures import tissue_pixels, write_svs
from support import cli, rows, states, stores

import wsi_pipeline

pytestmark = pytest.mark.usefixtures("inline", "uncharted")
TRAINED = {"labels": "labels.csv", "target": "label", "folds": 3, "epochs": 8}  # as `project` is


def results(out="wsi-out"):
    """Return the inode of every result file. Writing one again changes it."""
    folders = ("tissue", "tiles", "features", "runs")
    return {path: path.stat().st_ino for name in folders for path in Path(out, name).rglob("*") if path.is_file()}


def test_the_output_follows_the_contract(finished):
    out = finished / "wsi-out"
    assert (
        len(list(out.glob("tissue/*/s*.geojson"))) == len(list(out.glob("tissue/*/s*.jpg"))) == len(stores(out)) == 12
    )
    table = rows(out / "runs/deltamil/predictions.csv")
    assert list(table[0])[:7] == ["slide_id", "case_id", "fold", "label", "prediction", "p_dark", "p_pale"]
    assert [row["slide_id"] for row in table] == [f"s{index:02}" for index in range(12)]
    auc = json.loads((out / "runs/deltamil/metrics.json").read_text())["metrics"]["auc"]
    assert (set(auc), auc["mean"], len(auc["folds"])) == ({"mean", "std", "folds", "ci95", "p"}, 1.0, 3)
    assert {path.suffix for path in (out / "runs/deltamil/model").iterdir()} == {".safetensors", ".json", ".md"}
    assert not [*out.rglob("*.partial"), *out.glob("checkpoints/*")]
    job = json.loads(next(out.glob("jobs/2*.json")).read_text())
    assert (job["command"][1], job["outcome"], job["settings"]["tile"]["size"]) == ("run", "finished", 256)
    assert job["versions"]["torch"] and job["hardware"]["cores"]


def test_a_repeated_run_on_moved_files_computes_nothing_and_imports_no_torch(project, training_flags):
    Path("slides").rename("elsewhere")
    os.utime("elsewhere/s00.svs")
    before = results()
    done = cli("run", "elsewhere", *training_flags, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "0 computed, 12 cached" in done.stderr and "0 computed, 3 cached" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines() if line.startswith("import time")}
    assert "pydantic" in imported and not imported & {"torch", "timm", "distributed", "openslide"}
    assert results() == before


def test_another_aggregator_opens_no_slide(project, training_flags):
    # Any process of the job dies on opening a slide.
    Path("sitecustomize.py").write_text(
        "import openslide, tifffile, os\n"
        "openslide.OpenSlide.__init__ = tifffile.TiffFile.__init__ = lambda *a: os._exit(9)"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(project), os.environ.get("PYTHONPATH", "")])}
    assert "3 computed" in cli("run", "slides", *training_flags, "--aggregator", "mean", env=env).stderr
    cli("segment", "slides/s00.svs", "--out", "fresh", env=env, status=1)  # The trap does spring.


def test_another_tile_size_keeps_the_segmentation_and_the_earlier_tiles(project):
    before = results()
    wsi_pipeline.tile("slides", tile_size=128)
    assert before.items() <= results().items()
    assert (len(os.listdir("wsi-out/tissue")), len(os.listdir("wsi-out/tiles"))) == (1, 2)
    assert {slide["status"] for slide in states().values()} == {"partial"}


def test_a_replaced_slide_is_redone_and_a_damaged_store_rebuilt(project, tiny, training_flags):
    before = stores("wsi-out")
    write_svs(Path("slides/s00.svs"), tissue_pixels(1024, 768, seed=99))
    next(Path("wsi-out").glob("features/*/s01.zarr/features/c.*")).unlink()
    assert "damaged" in states()["s01"]["message"]
    assert "s01" in cli("train", *training_flags[:8], status=1).stderr

    listed = results()
    plan = cli("run", "slides", *training_flags, "--dry-run").stdout
    assert "changed" in plan and "damaged" in plan and "2 to compute, 10 cached" in plan
    assert results() == listed

    result = wsi_pipeline.extract("slides", tile_size=256, extractor=tiny[1], weights=tiny[3])
    assert result.counts["slides"] == (2, 10, 0)
    assert [name for name, store in stores("wsi-out").items() if store != before[name]] == ["s00"]


def test_the_old_features_of_a_replaced_slide_are_never_trained_on(project, capsys):
    Path("slides/s00.svs").write_text("now unreadable")
    assert list(wsi_pipeline.segment("slides").failed) == ["s00"]
    result = wsi_pipeline.train(labels="labels.csv", target="label", folds=2, epochs=1, aggregator="mean")
    assert "s00" not in [row["slide_id"] for row in rows(result.runs[0] / "predictions.csv")]
    assert "replaced" in capsys.readouterr().err


def test_features_are_not_trained_on_once_the_slides_resolution_is_corrected(project, tiny, capsys):
    Path("list.csv").write_text("path,mpp\nslides/s00.svs,0.25")
    wsi_pipeline.tile("list.csv", tile_size=256, extractor=tiny[1], weights=tiny[3])
    assert "s00" not in wsi_pipeline.open_features()
    assert "run it again: s00" in capsys.readouterr().err


def test_training_again_keeps_the_earlier_run_and_can_return_to_it(project):
    shutil.rmtree("slides")
    first = Path("wsi-out/runs/deltamil/predictions.csv").read_text()
    wsi_pipeline.train(**TRAINED | {"epochs": 1})
    (kept,) = Path("wsi-out/runs").glob("deltamil-*")
    assert (kept / "predictions.csv").read_text() == first != Path("wsi-out/runs/deltamil/predictions.csv").read_text()
    assert wsi_pipeline.train(**TRAINED).counts["folds"] == (0, 3, 0)
    assert Path("wsi-out/runs/deltamil/predictions.csv").read_text() == first
    assert len(os.listdir("wsi-out/runs")) == 2


def test_another_coverage_trains_nothing(project):
    assert wsi_pipeline.train(coverage=0.5, **TRAINED).counts["folds"] == (0, 3, 0)
    assert json.loads(Path("wsi-out/runs/deltamil/metrics.json").read_text())["confidence"]["coverage_asked"] == 0.5


def test_a_fallback_redoes_only_the_slides_that_use_it(tmp_path):
    write_svs(tmp_path / "known.svs", tissue_pixels(1024, 1024))
    write_svs(tmp_path / "unknown.svs", tissue_pixels(1024, 1024), facts="|")
    assert "--fallback-mpp" in wsi_pipeline.tile(tmp_path, out=tmp_path / "out").failed["unknown"]
    known = results(tmp_path / "out")
    for fallback, tiles in ((0.5, 4), (0.25, 1)):
        assert [
            slide.tiles for slide in wsi_pipeline.tile(tmp_path, out=tmp_path / "out", fallback_mpp=fallback).slides
        ] == [4, tiles]
    assert known.items() <= results(tmp_path / "out").items()


def test_a_format_from_a_newer_release_is_refused_not_overwritten(project):
    record = next(Path("wsi-out").glob("tissue/*/s00.json"))
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    with pytest.raises(wsi_pipeline.UsageError, match="newer"):
        wsi_pipeline.segment("slides")


def test_clean_lists_first_and_removes_only_its_own(project):
    wsi_pipeline.tile("slides", tile_size=128)
    wsi_pipeline.tile("slides", tile_size=64)
    (features,) = Path("wsi-out/features").iterdir()
    shutil.copytree(features / "s00.zarr", features / "s99.zarr.partial")
    mine = [
        folder / "notes.json" for folder in (features, *Path("wsi-out").glob("tiles/*"), Path("wsi-out/runs/deltamil"))
    ]
    for path in mine:
        path.write_text("{}")
    before = results()
    assert "s99.zarr.partial" in cli("clean").stdout
    assert results() == before
    cli("clean", "--yes")
    assert len(stores("wsi-out")) == 12 and len(list(Path("wsi-out").glob("tiles/*/s00.npy"))) == 2
    assert not (features / "s99.zarr.partial").exists()
    wsi_pipeline.clean(yes=True, features=features.name, name="deltamil")
    assert [path for name in ("features", "runs") for path in Path("wsi-out", name).glob("*/*")] == [mine[0], mine[-1]]
    assert all(path.exists() for path in mine)
