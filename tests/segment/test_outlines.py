import cv2
import numpy as np
import pytest
import shapely
from shapely import MultiPolygon, box

from wsi_pipeline.stages.segment.outlines import trace
from wsi_pipeline.stages.segment.preview import draw_preview


@pytest.mark.parametrize("seed", range(40))
def test_outlines_cover_exactly_the_mask(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 30, 2)) < rng.random()
    scale, origin = rng.uniform(0.5, 40, 2), rng.uniform(0, 1e5, 2)
    outlines = trace(mask, tuple(scale), tuple(origin))
    assert isinstance(outlines, MultiPolygon)
    assert outlines.is_valid
    assert outlines.area == pytest.approx(mask.sum() * scale.prod())
    y, x = np.indices(mask.shape) + 0.5
    assert (shapely.contains_xy(outlines, origin[0] + x * scale[0], origin[1] + y * scale[1]) == mask).all()


def test_an_island_in_a_hole():
    mask = np.ones((7, 7), bool)
    mask[1:6, 1:6], mask[3, 3] = False, True
    assert trace(mask, (2, 3)).equals(box(0, 0, 14, 21) - box(2, 3, 12, 18) | box(6, 9, 8, 12))


def test_an_empty_mask():
    assert trace(np.zeros((4, 4), bool), (1, 1)) == MultiPolygon()


def decode(jpeg):
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)[..., ::-1].astype(int)


def test_preview_maps_linearly_onto_the_slide():
    mask = np.zeros((200, 400), bool)
    mask[40:160, 80:320], mask[80:120, 160:240] = True, False
    outlines = trace(mask, (16, 8), (5000, 700))
    picture = decode(draw_preview(np.full((200, 400, 3), 240, np.uint8), outlines, (16, 8), (5000, 700), longest=200))
    assert picture.shape == (100, 200, 3)
    for cut, edges in ((picture[50], [40, 80, 120, 160]), (picture[:, 100], [20, 40, 60, 80])):
        drawn = np.flatnonzero(cut[:, 0] < 200) + 0.5
        assert np.abs(drawn[:, None] - edges).min(axis=1).max() < 2
        assert [cut[edge].argmax() for edge in edges] == [1, 2, 2, 1]


def test_preview_without_tissue_is_the_overview():
    picture = decode(draw_preview(np.full((30, 50, 3), (200, 100, 50), np.uint8), MultiPolygon(), (1, 1)))
    assert picture.shape == (30, 50, 3)
    assert np.abs(picture - (200, 100, 50)).max() <= 2
