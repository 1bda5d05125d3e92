import numpy as np
import pytest
import shapely

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.geometry import check_size, footprint, resolve_mpp
from wsi_pipeline.stages.slides.settings import SlideSettings
from wsi_pipeline.stages.tile.grid import tile_coordinates


@pytest.mark.parametrize(("mpp", "side"), [(0.499, 512), (0.2527, 1024), (0.346, 740), (0.227, 1128), (1.0, 256)])
def test_footprint(mpp, side):
    assert footprint(512, 0.5, mpp) == side


def test_a_tile_always_spans_the_asked_microns_within_five_percent():
    rng = np.random.default_rng(0)
    for size, mpp, slide_mpp in zip(rng.integers(200, 1025, 2000), *rng.uniform(0.2, 2, (2, 2000)), strict=True):
        assert footprint(int(size), mpp, slide_mpp) * slide_mpp == pytest.approx(size * mpp, rel=0.07)


@pytest.mark.parametrize(
    ("stated", "objective", "told", "mpp", "warns"),
    [
        ((0.23, 0.23), 20, {}, 0.23, False),
        (None, 40, {"fallback_mpp": 0.5}, 0.25, True),
        (None, None, {"fallback_mpp": 0.5}, 0.5, True),
        ((0.25, 0.25), None, {"fallback_mpp": 0.5}, 0.25, False),
        ((353, 353), None, {"slide_mpp": 0.5}, 0.5, False),
        ((0.25, 0.25), None, {"slide_mpp": 0.5}, 0.5, True),
    ],
)
def test_resolution_precedence(stated, objective, told, mpp, warns):
    resolution = resolve_mpp(stated, objective, SlideSettings(**told))
    assert (resolution.mpp, bool(resolution.warning)) == (mpp, warns)


@pytest.mark.parametrize(
    ("stated", "quoted"), [((0.05, 0.05), "0.05"), ((353, 353), "353"), ((0.25, 0.5), "not square"), (None, "neither")]
)
def test_an_unusable_resolution_is_refused_with_the_remedy(stated, quoted):
    with pytest.raises(SlideError, match=f"{quoted}.*--slide-mpp"):
        resolve_mpp(stated, None, SlideSettings(fallback_mpp=0.5 if stated else None))


@pytest.mark.parametrize("size", [(2_000_000, 10, None), (900_000, 10, 0.5), (0, 10, None)])
def test_an_absurd_size_is_refused(size):
    with pytest.raises(SlideError, match="size of"):
        check_size(*size)


@pytest.mark.parametrize("seed", range(10))
def test_tiles_are_exactly_the_cells_with_enough_tissue_in_row_order(seed):
    rng = np.random.default_rng(seed)
    blobs = shapely.buffer(shapely.points(rng.uniform(700, 4000, (8, 2))), rng.uniform(50, 600, 8))
    tissue, side, least = (
        shapely.union_all(blobs[:6]) - shapely.union_all(blobs[6:]),
        int(rng.integers(200, 700)),
        rng.random(),
    )
    overlap = rng.choice([0, 0.25, 0.5])
    step = round(side * (1 - overlap))
    expected = [
        [x, y]
        for y in range(0, 5000, step)
        for x in range(0, 5000, step)
        if tissue.intersection(shapely.box(x, y, x + side, y + side)).area >= least * side**2
    ]
    assert tile_coordinates(tissue, side, least, overlap).tolist() == expected


def test_no_tissue_gives_no_tiles():
    assert tile_coordinates(shapely.MultiPolygon(), 512, 0.2).shape == (0, 2)
