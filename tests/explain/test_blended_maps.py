import numpy as np
import pytest

from wsi_pipeline.stages.explain.heatmap import TileMap


@pytest.mark.parametrize("step", [256, 384])
def test_overlapping_tiles_blend_in_place_and_leave_the_rest_clear(step):
    coords = 1000 + step * np.array([(x, y) for y in range(3) for x in range(5)] + [(0, 8)])
    tiles = TileMap(coords, 512, ranks=coords[:, 0].astype(float))
    picture, (left, top, width, height) = tiles.blended(tiles.ranks)
    assert tiles.overlap and not TileMap(coords, step, tiles.ranks).overlap
    assert (left, top, width, height) == (1000, 1000, 4 * step + 512, 8 * step + 512)
    row = picture[10]
    assert (row[0], row[-1]) == pytest.approx((1000, 1000 + 4 * step))
    assert np.diff(row).min() + 1e-6 >= 0 and np.diff(row).max() < step / 3
    assert np.isnan(picture[-1, 16:]).all() and picture[-1, :16] == pytest.approx(1000)
