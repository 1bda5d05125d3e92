"""A tile is encoded once, whichever outline chose it."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
import zarr
from fixtures import tissue_pixels, write_svs
from support import cli, rot, rows

import wsi_pipeline

QUICK = {"labels": "labels.csv", "target": "label", "folds": 2, "epochs": 1, "aggregator": "mean"}


@pytest.fixture
def extract(project, tiny, inline):
    def call(slides="slides", **flags):
        """Return the set's folder, and how many tiles were encoded."""
        before = set(Path().glob("*/jobs/2*.json"))
        result = wsi_pipeline.extract(slides, tile_size=256, extractor=tiny[1], weights=tiny[3], **flags)
        (job,) = set(Path().glob("*/jobs/2*.json")) - before
        assert not result.failed
        return result.features[0], json.loads(job.read_text())["slides"].get("encoded", 0)

    return call


def cut_out(*box):
    Path("regions").mkdir(exist_ok=True)
    feature = {"type": "Feature", "geometry": shapely.box(*box).__geo_interface__}
    Path("regions/s00.geojson").write_text(json.dumps(feature))


def tiles(feature_set, slide="s00"):
    group = zarr.open_group(feature_set / f"{slide}.zarr", mode="r")
    return dict(zip(map(tuple, group["coords"][:].tolist()), group["features"][:].tolist(), strict=True))


def test_cutting_a_region_imports_no_torch_in_any_process_and_keeps_both_stores(project, tiny):
    (first,) = Path("wsi-out/features").iterdir()
    cut_out(0, 0, 512, 768)
    Path("sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    command = ["run", "slides", "--tile-size", 256, *tiny, "--exclude", "regions"]
    env = os.environ | {"PYTHONPATH": str(project)}
    cli(*command, env=env)
    (second,) = set(Path("wsi-out/features").iterdir()) - {first}
    assert tiles(second) == {corner: row for corner, row in tiles(first).items() if corner[0] >= 512} != {}
    assert tiles(second, "s01") == tiles(first, "s01")
    assert "torch" in cli(*command, "--out", "fresh", env=env, status=1).stderr  # The trap does spring.


@pytest.mark.parametrize("change", [{"min_tissue": 0.01}, {"method": "all"}])
def test_only_new_tiles_are_encoded(extract, change):
    shutil.rmtree("wsi-out")
    few, _ = extract("slides/s00.svs", min_tissue=0.9)
    more, encoded = extract("slides/s00.svs", **change)
    fresh, _ = extract("slides/s00.svs", out="fresh", **change)
    assert 0 < encoded == len(tiles(more)) - len(tiles(few)) < len(tiles(more))
    assert list(tiles(more)) == list(tiles(fresh))
    np.testing.assert_allclose(list(tiles(more).values()), list(tiles(fresh).values()), atol=5e-3)


@pytest.mark.parametrize("change", [{"read": "fast"}, {"slide_mpp": 0.25}, {"mpp": 1}])
def test_tiles_of_other_pixels_are_not_reused(extract, change):
    feature_set, encoded = extract("slides/s00.svs", **change)
    assert encoded == len(tiles(feature_set))


def test_a_damaged_store_lends_nothing(extract):
    (first,) = Path("wsi-out/features").iterdir()
    sound = tiles(first)
    rot(first / "s00.zarr/features/c.0.0", 0)
    second, encoded = extract("slides/s00.svs", min_piece_mm2=0.02)
    assert encoded == len(sound) and tiles(second) == sound


def test_a_renamed_slide_is_not_encoded_again(extract):
    Path("slides/s00.svs").rename("slides/renamed.svs")
    feature_set, encoded = extract()
    assert not encoded and tiles(feature_set, "renamed") == tiles(feature_set)


def test_an_edited_region_makes_a_set_beside_the_old_and_train_follows_it(extract, capsys):
    shutil.rmtree("wsi-out/features")
    cut_out(0, 0, 512, 768)
    first, _ = extract(exclude="regions")
    before = tiles(first)
    cut_out(0, 0, 256, 768)
    second, encoded = extract("slides/s00.svs", exclude="regions")
    assert second != first and tiles(first) == before and encoded == len(tiles(second)) - len(before) > 0
    result = wsi_pipeline.train(**QUICK)
    assert result.features == [second] and len(rows(result.runs[0] / "predictions.csv")) == 12
    assert "11 slides that the latest `run` or `import` left out are used too: s01" in capsys.readouterr().err
    wsi_pipeline.train(features=first.name, **QUICK)
    errors = capsys.readouterr().err
    assert "earlier regions or resolutions than the latest call's: s00" in errors and "1 changed: s00" in errors
    cut_out(0, 0, 512, 768)
    assert extract(exclude="regions") == (first, 0)


def test_another_fallback_makes_a_set_beside_the_old(extract):
    write_svs(Path("slides/unknown.svs"), tissue_pixels(1024, 1024), facts="|")
    first, _ = extract(fallback_mpp=0.5)
    before = tiles(first, "unknown")
    second, encoded = extract(fallback_mpp=0.25)
    assert tiles(first, "unknown") == before and encoded == len(tiles(second, "unknown")) == 4
    assert tiles(second) == tiles(first)
    assert extract(fallback_mpp=0.5) == (first, 0)
