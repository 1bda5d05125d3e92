import json

import numpy as np
import pytest
from shapely import MultiPolygon, box

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.segment.geojson import read_outlines, tissue_geojson
from wsi_pipeline.stages.segment.outlines import trace
from wsi_pipeline.stages.tile.regions.reading import read_region_file

RING = [[0, 0], [10, 0], [10, 10], [0, 10], [0, 0]]
SQUARE = {"type": "Polygon", "coordinates": [RING]}
POINT = {"type": "Point", "coordinates": [50, 50]}


def feature(geometry, **members):
    return {"type": "Feature", "geometry": geometry, **members}


@pytest.fixture
def read(tmp_path):
    def read(content, origin=(0, 0), encoding="utf-8"):
        path = tmp_path / "slide.geojson"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding=encoding)
        return read_region_file(path, origin)

    return read


@pytest.mark.parametrize("seed", range(20))
def test_round_trip(read, seed):
    rng = np.random.default_rng(seed)
    origin = tuple(rng.integers(0, 50000, 2).tolist())
    outlines = trace(rng.random((15, 20)) < rng.random(), tuple(rng.uniform(1, 40, 2)), origin)
    written = json.dumps(tissue_geojson(outlines, origin))
    for back in (read(written, origin), read_outlines(written.encode(), origin)):
        assert back.is_valid
        assert back.symmetric_difference(outlines).area < 1e-4


def test_written_as_qupath_annotations_from_the_bounds():
    written = tissue_geojson(MultiPolygon([box(100, 200, 110, 210)]), (100, 200))
    assert (written["type"], written["origin"], written["format_version"]) == ("FeatureCollection", [100, 200], 1)
    [piece] = written["features"]
    assert {tuple(point) for point in piece["geometry"]["coordinates"][0]} == {tuple(point) for point in RING}
    assert piece["properties"]["objectType"] == "annotation"
    assert set(piece["properties"]["classification"]) == {"name", "color"}


@pytest.mark.parametrize(
    "content",
    [
        {"type": "FeatureCollection", "features": [feature(SQUARE), feature(POINT), feature(SQUARE)]},
        [feature(SQUARE, id="PathAnnotationObject", properties={"classification": {"colorRGB": -3670016}})],
        feature(SQUARE, properties={"classification": "Tumor", "measurements": {"area": "NaN"}}),
        feature({**SQUARE, "plane": {"c": -1, "z": 0, "t": 0}}),
        [feature(None), feature(SQUARE)],
        SQUARE,
        {"type": "MultiPolygon", "coordinates": [[RING]]},
        {"type": "GeometryCollection", "geometries": [POINT, SQUARE]},
        {"type": "Polygon", "coordinates": [RING[:-1]]},
        {"type": "Polygon", "coordinates": [[[*point, 3] for point in RING]]},
    ],
)
def test_every_form_is_read_and_shifted(read, content):
    assert read(content, (100, 200)).equals(box(100, 200, 110, 210))


def test_a_byte_order_mark(read):
    assert read(SQUARE, encoding="utf-8-sig").area == 100


def test_both_halves_of_a_crossed_ring_are_kept(read):
    regions = read({"type": "Polygon", "coordinates": [[[0, 0], [10, 10], [10, 0], [0, 10], [0, 0]]]})
    assert regions.is_valid
    assert regions.area == 50


@pytest.mark.parametrize("content", [[], {"type": "FeatureCollection", "features": []}])
def test_an_empty_collection(read, content):
    assert read(content) == MultiPolygon()
    assert read_outlines(json.dumps(tissue_geojson(MultiPolygon())).encode()).is_empty


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not valid GeoJSON"),
        ("<Annotations/>", "not valid GeoJSON"),
        ([1, 2], "not valid GeoJSON"),
        ({"shapes": []}, "'type' is missing"),
        ({"type": "FeatureCollection"}, "'features' is missing"),
        ({"type": "Circle", "coordinates": [1, 2]}, "not valid GeoJSON"),
        ({"type": "Polygon", "coordinates": RING}, "not valid GeoJSON"),
        ({"type": "Polygon", "coordinates": [RING[:2]]}, "not valid GeoJSON"),
        ({"type": "Polygon", "coordinates": [[[0, 0], [float("nan"), 1], [5, 5], [0, 0]]]}, "not finite"),
        ([feature(POINT), feature({"type": "LineString", "coordinates": RING})], "only points or lines"),
        ([feature(None)], "only points or lines"),
        ({"type": "Polygon", "coordinates": [[[0, 0], [1, 1], [2, 2], [0, 0]]]}, "only points or lines"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(read, content, cause):
    with pytest.raises(SlideError, match=rf"slide\.geojson.*{cause}"):
        read(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(SlideError, match=r"cannot read.*absent\.geojson"):
        read_region_file(tmp_path / "absent.geojson")


def test_trident_contours(data):
    [path] = (data / "interchange/trident").rglob("*.geojson")
    regions = read_region_file(path)
    assert box(0, 0, 2230, 2980).contains(regions)
    assert 0.2 < regions.area / (2220 * 2967) < 0.6
