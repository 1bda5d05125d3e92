"""A tile is encoded once, whichever outline chose it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from fixtures import tissue_pixels, write_svs
from support import rot

import wsi_pipeline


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


def tiles(feature_set, slide="s00"):
    group = zarr.open_group(feature_set / f"{slide}.zarr", mode="r")
    return dict(zip(map(tuple, group["coords"][:].tolist()), group["features"][:].tolist(), strict=True))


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


def test_another_fallback_replaces_a_store_and_going_back_encodes_nothing(extract):
    write_svs(Path("slides/unknown.svs"), tissue_pixels(1024, 1024), facts="|")
    feature_set, _ = extract(fallback_mpp=0.5)
    before = tiles(feature_set, "unknown")
    assert extract(fallback_mpp=0.25) == (feature_set, 4) and len(tiles(feature_set, "unknown")) == 4
    assert extract(fallback_mpp=0.5) == (feature_set, 0) and tiles(feature_set, "unknown") == before
