"""Which tiles a user's regions keep."""

import numpy as np
import pytest
from shapely import LineString, MultiPolygon, Point, box, union_all

from wsi_pipeline.stages.tile.grid import tile_coordinates
from wsi_pipeline.stages.tile.mask import region_mask

SIDE = 512
COORDS = tile_coordinates(box(0, 0, 4 * SIDE, 4 * SIDE), SIDE, 0.2)


@pytest.mark.parametrize(
    ("region", "dropped"),
    [
        (box(0, 600, 2048, 603), [4, 5, 6, 7]),
        (box(0, 510, 1024, 515), [0, 1, 4, 5]),
        (box(700, 700, 705, 705), [5]),
        (box(512, 512, 1024, 1024), [5]),
        (box(505, 505, 1030, 1030), [5]),
        (box(512, 512, 1050, 1024), [5, 6]),
        (box(2045, 0, 3000, 500), []),
        (MultiPolygon(), []),
    ],
    ids=["thin band", "band on a seam", "dot", "one tile", "slivers", "over a sliver", "beside the tiles", "empty"],
)
def test_exclude_drops_what_it_touches_beyond_a_sliver(region, dropped):
    assert np.flatnonzero(~region_mask(COORDS, SIDE, exclude=region)).tolist() == dropped


def test_a_tile_in_a_hole_stays():
    ring = box(0, 0, 2048, 2048) - box(510, 510, 1030, 1030)
    assert np.flatnonzero(region_mask(COORDS, SIDE, exclude=ring)).tolist() == [5]


def test_no_regions_and_no_tiles():
    assert region_mask(COORDS, SIDE).all()
    assert not region_mask(COORDS, SIDE, include=MultiPolygon()).any()
    assert region_mask(COORDS[:0], SIDE, include=box(0, 0, 9, 9), exclude=box(0, 0, 9, 9)).shape == (0,)


@pytest.mark.parametrize("seed", range(20))
def test_random_regions(seed):
    rng = np.random.default_rng(seed)
    include = union_all([Point(rng.uniform(0, 2048, 2)).buffer(rng.uniform(50, 700)) for _ in range(5)])
    exclude = LineString(rng.uniform(0, 2048, (2, 2))).buffer(rng.uniform(1, 100))
    included = region_mask(COORDS, SIDE, include=include, min_inside=0.3)
    assert COORDS[included].tolist() == [c for c in tile_coordinates(include, SIDE, 0.3).tolist() if max(c) < 2048]

    spared = region_mask(COORDS, SIDE, exclude=exclude)
    shares = np.array([exclude.intersection(box(x, y, x + SIDE, y + SIDE)).area for x, y in COORDS]) / SIDE**2
    assert not spared.all()
    assert (shares[spared] <= 0.02).all()
    assert (shares[~spared] > 0).all()
    assert (region_mask(COORDS, SIDE, include, exclude, min_inside=0.3) == included & spared).all()
