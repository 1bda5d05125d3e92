import numpy as np
import pytest
import tifffile
import zarr
from fixtures import write_svs
from stain import shift

import wsi_pipeline
from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.extract.stain import REFERENCE_AMOUNTS, REFERENCE_STAINS, fit_stain, restain


def test_any_two_stains_come_out_as_the_references():
    rng = np.random.default_rng(0)
    amounts = rng.uniform(0.3, 1, (1, 200, 200, 2)) * rng.choice([[1, 0], [0, 1], [0.7, 0.7]], (1, 200, 200))
    expected = 240 * np.exp(-amounts * REFERENCE_AMOUNTS / np.percentile(amounts, 99, (0, 1, 2)) @ REFERENCE_STAINS.T)
    pixels = (240 * np.exp(-amounts @ np.array([[0.9, 0.8, 0.4], [0.3, 1.1, 0.5]])) - 1).round().astype(np.uint8)
    restain(pixels, fit_stain(pixels.reshape(-1, 3)))
    assert np.abs(pixels - expected).mean() < 3


@pytest.mark.parametrize("value", [245, 100])
def test_glass_and_grey_cannot_be_fitted(value):
    with pytest.raises(SlideError, match="--stain macenko"):
        fit_stain(np.full((5000, 3), value, np.uint8))


def test_it_makes_a_set_of_its_own_in_which_a_shifted_slide_is_like_its_original(data, tmp_path, tiny, inline):
    pixels = tifffile.imread(data / "slides/CMU-1-Small-Region.svs")[700:1724, 800:1568]
    shift(write_svs(tmp_path / "slides/a.svs", pixels), tmp_path / "slides/b.svs")
    flags = {"extractor": tiny[1], "weights": tiny[3], "tile_size": 256, "method": "all", "out": tmp_path / "out"}
    gaps = {}
    for stain in (None, "macenko"):
        (folder,) = wsi_pipeline.extract(tmp_path / "slides", stain=stain, **flags).features
        a, b = (zarr.open_group(folder / f"{name}.zarr")["features"][:].astype(float) for name in "ab")
        gaps[folder] = np.linalg.norm(a - b) / np.linalg.norm(a - a.mean(0))
    plain, normalised = gaps.values()
    assert normalised < plain / 2
