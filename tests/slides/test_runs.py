"""Whole runs on slides whose pixels depend on more than their first reading."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from fixtures import tissue_pixels, write_svs
from PIL import ImageCms
from slide_files import write_zarr
from support import stores

import wsi_pipeline

pytestmark = pytest.mark.usefixtures("here", "inline")

PIXELS = tissue_pixels(768, 768)


@pytest.fixture
def flags(tiny):
    return {"extractor": tiny[1], "weights": tiny[3], "tile_size": 256}


def test_icc_colour_makes_a_feature_set_of_its_own(flags):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    write_svs(Path("in/profiled.svs"), PIXELS[..., ::-1], compression="zlib", iccprofile=red_and_blue_swapped)
    write_svs(Path("in/plain.svs"), PIXELS, compression="zlib")
    wsi_pipeline.extract("in", **flags)
    plain, profiled = wsi_pipeline.extract("in", colour="icc", **flags).slides
    assert "no colour profile" in str(plain.warnings) and "profile" not in str(profiled.warnings)
    features = {}
    for path in Path("wsi-out").glob("features/*/*.zarr"):
        store = zarr.open_group(path, mode="r")
        features[path.stem, store.attrs["identity"].get("colour")] = store["features"][:].astype(float).mean(0)
    true = features["plain", None]
    assert np.array_equal(features["plain", "icc"], true)
    assert np.abs(features["profiled", "icc"] - true).max() < np.abs(features["profiled", None] - true).max() / 10


def test_an_ome_zarr_fails_while_its_copy_is_unfinished_and_is_whole_afterwards(flags):
    write_zarr(Path("source/a.zarr"), PIXELS, axes="cyx")
    wsi_pipeline.extract("source", out="expected", **flags)
    shutil.copytree("source", "copy", ignore=shutil.ignore_patterns("?.1.2"))
    (unfinished,) = wsi_pipeline.extract("copy", **flags).slides
    assert unfinished.status == "failed" and "Let its copy finish" in unfinished.message
    shutil.copytree("source", "copy", dirs_exist_ok=True)
    wsi_pipeline.extract("copy", **flags)
    assert stores("wsi-out") == stores("expected")
