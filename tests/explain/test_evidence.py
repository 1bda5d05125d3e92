import io

import numpy as np
import pytest
import shapely
from PIL import Image

from wsi_pipeline.stages.evaluate.drawing import picture
from wsi_pipeline.stages.explain.attention import SlideAttention, percentiles
from wsi_pipeline.stages.explain.experiments import retained, tiles_in
from wsi_pipeline.stages.explain.heatmap import TileMap, heatmap_figure, heatmap_thumbnail
from wsi_pipeline.stages.explain.pixels import Backdrop


def test_ranks_and_retained_tiles():
    attention, rng = np.array([0.1, 0.4, 0.2, 0.3]), np.random.default_rng(0)
    assert percentiles(attention).tolist() == [12.5, 87.5, 37.5, 62.5]
    assert percentiles(np.ones(7)).tolist() == [50] * 7
    assert retained(attention, 0.5, "top", rng).tolist() == [1, 3]
    assert retained(attention, 0.01, "bottom", rng).tolist() == [0]


def test_marked_regions_claim_centred_tiles_and_a_tiny_one_claims_its_own():
    regions = shapely.MultiPolygon([shapely.box(0, 0, 110, 100), shapely.box(305, 5, 310, 10)])
    assert tiles_in(regions, np.array([[0, 0], [100, 0], [200, 0], [300, 0]]), 100).tolist() == [
        True,
        False,
        False,
        True,
    ]


def test_qupath_tiles_count_from_the_slides_bounds():
    attention = SlideAttention("a", np.array([[1024, 2048]]), 512, weights=np.array([0.8]), ranks=np.array([50.0]))
    (tile,) = attention.geojson(origin=(1000, 2000))["features"]
    assert shapely.geometry.shape(tile["geometry"]).bounds == (24, 48, 536, 560)
    assert (tile["properties"]["objectType"], tile["properties"]["measurements"]["attention"]) == ("tile", 0.8)


def figure_image(tiles):
    return Image.open(io.BytesIO(picture(heatmap_figure(tiles, "a"))))


@pytest.mark.parametrize("draw", [figure_image, heatmap_thumbnail])
def test_a_bottom_right_tile_lands_in_place_at_a_non_integer_scale(draw):
    pixels = np.full((270, 410, 3), 255, np.uint8)
    pixels[170:270, 310:410] = 0  # the tile at (3172, 1741), at 10.24 pixels a pixel
    backdrop = Backdrop(pixels, (-2.4, 0.2, 410 * 10.24, 270 * 10.24))

    def drawn(corner):
        tiles = TileMap(np.array([[0, 0], corner]), 1024, np.array([0.0, 100.0]), 0.25, backdrop)
        return np.asarray(draw(tiles).convert("RGB")).astype(int)

    bare = drawn([9000, 9000])  # off the picture
    marked = np.argwhere(np.abs(drawn([3172, 1741]) - bare).sum(2) > 30)
    assert len(marked) > 5000
    assert (bare[tuple(marked.T)].sum(1) < 100).mean() > 0.97
