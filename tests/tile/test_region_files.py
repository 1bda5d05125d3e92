"""Regions as ImageScope, ASAP, QuPath and TRIDENT save them, and the names that their files go by."""

import json
import math
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shapely import box, union_all
from shapely.geometry import mapping

from wsi_pipeline.stages.common.errors import SlideError, UsageError
from wsi_pipeline.stages.tile.regions import xml_formats
from wsi_pipeline.stages.tile.regions.folder import RegionFolder
from wsi_pipeline.stages.tile.regions.reading import read_region_file

BIG, HOLE, ISLAND, APART = box(0, 0, 100, 100), box(20, 20, 80, 80), box(40, 40, 50, 50), box(200, 0, 210, 10)
ORIGIN = (1000, 5000)

pytestmark = pytest.mark.usefixtures("here")


def corners(shape):
    return shape if isinstance(shape, list) else shape.exterior.coords[:-1]


def region(shape, kind=0, negative=0, text=""):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in corners(shape))
    return f'<Region Type="{kind}" Text="{text}" NegativeROA="{negative}"><Vertices>{vertices}</Vertices></Region>'


def imagescope(*layers):
    drawn = [
        f'<Annotation Id="{number}" Name="{name}"><Regions>{"".join(regions)}</Regions></Annotation>'
        for number, (name, *regions) in enumerate(layers, 1)
    ]
    return f'<Annotations MicronsPerPixel="0.5">{"".join(drawn)}</Annotations>'


def asap(*annotations, groups=""):
    drawn = ""
    for shape, group, kind in annotations:
        points = [f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(corners(shape))]
        points = "".join(points[::2] + points[1::2])
        drawn += (
            f'<Annotation Name="a" Type="{kind}" PartOfGroup="{group}"><Coordinates>{points}</Coordinates></Annotation>'
        )
    groups = f"<AnnotationGroups>{groups}</AnnotationGroups>"
    return f"<ASAP_Annotations><Annotations>{drawn}</Annotations>{groups}</ASAP_Annotations>"


def geojson(*features):
    return json.dumps([{"type": "Feature", "geometry": mapping(shape), "properties": it} for shape, it in features])


def read(text, origin=(0, 0), classes=(), encoding="utf-8"):
    (path := Path("a.xml" if "<" in text else "a.json")).write_text(text, encoding=encoding)
    return read_region_file(path, origin, classes)


def folder_of(*names, text=None):
    Path("regions").mkdir(exist_ok=True)
    for name in names:
        usual = imagescope(("", region(BIG))) if name.lower().endswith("xml") else geojson((BIG, {}))
        Path("regions", name).write_text(text or usual)
    return Path("regions")


def test_imagescope_shapes():
    lines = [region([(0, 0), (300, 300)], kind) for kind in (3, 4)]
    assert read(imagescope(("", region(BIG), region(APART, 1), *lines))).equals(BIG | APART)
    ellipse = read(imagescope(("", region([(140, 120), (100, 100)], 2))))
    assert ellipse.bounds == pytest.approx((100, 100, 140, 120))
    assert ellipse.area == pytest.approx(math.pi * 20 * 10, rel=1e-3)


def test_a_negative_region_is_a_hole_in_its_own_layer_and_may_hold_an_island():
    tumour = ("Tumour", region(ISLAND), region(HOLE, negative=1), region(BIG))
    assert read(imagescope(tumour)).equals(BIG - HOLE | ISLAND)
    assert read(imagescope(tumour), classes=["tumour"]).equals(BIG - HOLE | ISLAND)
    assert read(imagescope(tumour, ("Section", region(BIG)))).equals(BIG)
    assert read(imagescope(("A", region(BIG)), ("B", region(HOLE, negative=1)))).equals(BIG - HOLE)


def test_imagescope_classes_are_layers_or_texts():
    text = imagescope(("Tumour", region(BIG)), ("", region(APART, text="Fold"), region(ISLAND)))
    assert read(text, classes=["fold"]).equals(APART)
    assert read(text, classes=["Layer 2"]).equals(APART | ISLAND)
    assert read(text, classes=["stroma"]).is_empty


def test_asap_groups_and_holes():
    nested = '<Group Name="_0" PartOfGroup="Tumor"/><Group Name="Tumor" PartOfGroup="_0"/>'
    dots = ([(0, 0), (500, 0), (0, 500)], "cells", "PointSet")
    text = asap((BIG, "_0", "Polygon"), (HOLE, "_2", "Spline"), (APART, "None", "Rectangle"), dots, groups=nested)
    assert read(text).equals(BIG - HOLE | APART)
    assert read(text, classes=["Tumor"]).equals(BIG - HOLE)
    assert read(text, classes=["_2"]).equals(HOLE)
    assert read(asap((BIG, "Fold", "Polygon"), (APART, "Exclusion", "Polygon"))).equals(BIG | APART)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_decimal_commas_and_other_encodings(encoding):
    text = asap(([("0,5", 0), (10, 0), (10, 10), ("0,5", 10)], "Tumör", "Polygon"))
    assert read(text, classes=["TUMÖR"], encoding=encoding).equals(box(0.5, 0, 10, 10))


@pytest.mark.parametrize(
    "properties",
    [
        {"classification": {"name": "Tumor", "color": [200, 0, 0]}},
        {"classification": " TUMOR"},
        {"classification": {"names": ["Tumor", "Positive"]}},
        {"classification": {"name": "Tumor: Positive"}},
        {"name": "Tumor"},
    ],
)
def test_qupath_classes(properties):
    others = [(APART, {"classification": {"name": "Tumor bed"}, "name": "Tumor"}), (APART, None)]
    assert read(geojson((BIG - HOLE, properties), *others), classes=["tumor"]).equals(BIG - HOLE)


@pytest.mark.parametrize(
    ("text", "corner"),
    [
        (geojson((BIG, {"objectType": "annotation"})), ORIGIN),
        (geojson((BIG, {"tissue_id": 0})), (0, 0)),
        (imagescope(("", region(BIG))), ORIGIN),
        (asap((BIG, "None", "Polygon")), (0, 0)),
    ],
    ids=["QuPath", "TRIDENT", "ImageScope", "ASAP"],
)
def test_each_program_counts_from_its_own_corner(text, corner):
    assert read(text, ORIGIN).bounds[:2] == corner


BOXES = st.lists(st.tuples(*[st.integers(0, 30)] * 2, *[st.integers(1, 20)] * 2), min_size=1, max_size=5)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(BOXES)
def test_every_format_gives_the_same_area(sizes):
    shapes = [box(x, y, x + width, y + height) for x, y, width, height in sizes]
    for text in (
        geojson(*[(shape, {}) for shape in shapes]),
        imagescope(("", *map(region, shapes))),
        asap(*[(shape, "None", "Polygon") for shape in shapes]),
    ):
        assert read(text).equals(union_all(shapes))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('<!DOCTYPE a [<!ENTITY b "c">]>' + imagescope(("&b;", region(BIG))), "DOCTYPE"),
        (imagescope(("", region(BIG)))[:-9], "unclosed token"),
        ("<annotations><ndpviewstate/></annotations>", "starts with <annotations>"),
        ("<Annotations><Annotation><Coordinates/></Annotation></Annotations>", "'Regions' is missing"),
        (imagescope(("", region(BIG))).replace(' Y="', ' y="'), "'Y' is missing"),
        (imagescope(("", region([(0, 0), ("nan", 5), (5, 5), (5, 0)]))), "not finite"),
        (imagescope(("", region(BIG, negative=1))), "only negative regions"),
        (asap(([(1, 1)], "None", "Dot")), "only points or lines"),
    ],
)
def test_bad_xml_is_named_with_its_cause(text, cause):
    with pytest.raises(SlideError, match=rf"a\.xml.*{cause}"):
        read(text)


def test_huge_xml_is_refused_unread():
    Path("a.xml").touch()
    os.truncate("a.xml", (xml_formats.LARGEST_MB << 20) + 1)
    with pytest.raises(SlideError, match="is over 100 MB"):
        read_region_file(Path("a.xml"))


@pytest.mark.parametrize(
    ("tumour", "normal"), [("_0", "_2"), ("_1", "_2"), ("Tumor", "Exclusion"), ("metastases", "normal")]
)
def test_normal_tissue_in_either_camelyon_is_never_tumour(tumour, normal):
    text = asap((HOLE, normal, "Polygon"), (BIG, tumour, "Polygon"), (APART, normal, "Polygon"))
    assert read(text).equals(BIG - HOLE)
    assert read(text, classes=[tumour]).equals(BIG - HOLE)
    assert read(text, classes=[normal]).equals(HOLE | APART)


def test_camelyons_names_in_other_files():
    assert read(asap((BIG, "Section", "Polygon"), (HOLE, "normal", "Polygon"))).equals(BIG)
    assert read(asap((BIG, "Lesion", "Polygon"), (HOLE, "Exclusion", "Polygon"))).equals(BIG - HOLE)
    beside = box(90, 0, 200, 100)
    assert read(asap((BIG, "Fold", "Polygon"), (beside, "Exclusion", "Polygon"))).equals(BIG | beside)


@pytest.mark.parametrize("kind", [{"objectType": "cell"}, {"objectType": "detection"}, {"object_type": "cell"}])
def test_cells_are_not_regions(kind):
    cell = (APART, kind | {"classification": "Tumor"})
    text = geojson((BIG, {"classification": "Tumor"}), cell)
    assert read(text).equals(BIG)
    assert read(text, classes=["Tumor"]).equals(BIG)
    with pytest.raises(SlideError, match=r"a\.json holds only cells"):
        read(geojson(cell))


def test_cells_in_older_files_are_known_by_their_id():
    features = json.loads(geojson((BIG, {}), (APART, {})))
    features[0]["id"] = "PathAnnotationObject"
    features[1]["id"] = "PathCellObject"
    assert read(json.dumps(features)).equals(BIG)


@pytest.mark.parametrize("kind", ["tile", "tmaCore"])
def test_a_grid_counts_only_where_nothing_was_drawn(kind):
    assert read(geojson((BIG, {"objectType": kind}))).equals(BIG)
    assert read(geojson((BIG, {"objectType": kind}), (HOLE, {}))).equals(HOLE)


def test_a_chosen_class_that_encloses_nothing_is_refused():
    with pytest.raises(SlideError, match="only points or lines of these classes"):
        read(
            geojson((BIG, {"name": "Tumor"}), (APART.exterior, {"name": "Fold"})).replace("LinearRing", "LineString"),
            classes=["fold"],
        )


@pytest.mark.parametrize("end", [".geojson", ".json", ".xml", ".XML", ".svs.geojson", ".ome.tif.GeoJSON", ".ndpi.xml"])
def test_the_usual_names(end):
    path = folder_of(f"a.1{end}", "a.geojson", "a.10.geojson", "a.1.jpg", "a.1.svs", "b.svs", "c.svs", ".DS_Store")
    folder = RegionFolder.open(path, ["a.1", "b"])
    assert folder.files == {"a.1": path / f"a.1{end}"}
    assert folder.unused == ["a.10.geojson", "a.geojson"]
    assert folder.read("a.1").equals(BIG)
    assert folder.read("b") is None


def test_two_files_are_refused_unless_one_is_no_regions():
    folder_of("a.json", text='{"checksum": "0", "files": {".geojson": [1, "0"]}}')
    assert RegionFolder.open(folder_of("a.geojson"), ["a"]).files["a"].name == "a.geojson"
    with pytest.raises(UsageError, match=r"several files for one slide: a\.XML, a\.geojson"):
        RegionFolder.open(folder_of("a.XML"), ["a"])


@pytest.mark.parametrize(
    "name",
    [
        "b.ndpi.ndpa",
        "b.csv",
        "b.qpdata",
        "b.annotations",
        "b.png",
        "b",
        "a.csv",
        "b.geojson.gz",
        "b_mask.tif",
        "B.xml",
        "b-fold.xml",
    ],
)
def test_a_file_that_is_meant_for_a_slide_is_read_or_refused_by_name(name):
    with pytest.raises(UsageError, match=f": {name}. "):
        RegionFolder.open(folder_of("a.xml", name), ["a", "b"])


def test_a_tcga_name_without_its_uuid_is_refused():
    slide = "TCGA-A1-A0SK-01Z-00-DX1.A44D70FA-4D96-43F4-9DD7-A61535786297"
    with pytest.raises(UsageError, match=f"such as {slide}.geojson"):
        RegionFolder.open(folder_of("a.xml", "TCGA-A1-A0SK-01Z-00-DX1.xml"), ["a", slide])


def test_files_of_other_slides_are_only_listed():
    path = folder_of("s1.xml", "s1_old.xml", "s40.xml", "s4-b.xml", "s4.tif", "notes.txt")
    assert RegionFolder.open(path, ["s1", "s4", "s4-b"]).unused == ["notes.txt", "s1_old.xml", "s4.tif", "s40.xml"]
    with pytest.raises(UsageError, match="no regions for these slides"):
        RegionFolder.open(path, ["t"])
    assert not RegionFolder.open(path, ["t"], allow_empty=True).files


def test_a_class_that_no_file_has_is_refused():
    folder_of("a.xml", text=imagescope(("Tumour", region(BIG))))
    path = folder_of("b.xml", text=imagescope(("Fold", region(BIG))))
    assert RegionFolder.open(path, ["a"], ["FOLD"]).read("a").is_empty
    with pytest.raises(UsageError, match=r"--exclude-classes.*class tumor\. Its classes are: fold, tumour"):
        RegionFolder.open(path, ["a"], ["Fold", "Tumor"])


def test_the_key_follows_the_file_and_the_classes():
    path = folder_of("a.xml", text=imagescope(("Fold", region(BIG))))
    keys = {RegionFolder.open(path, ["a"], classes).key("a") for classes in ([], ["Fold"], ["fold"])}
    folder_of("a.xml", text=imagescope(("Fold", region(HOLE))))
    keys.add(RegionFolder.open(path, ["a"]).key("a"))
    assert len(keys) == 3


def test_regions_from_another_scan_are_refused():
    folder = RegionFolder.open(folder_of("a.xml", text=asap((BIG, "None", "Polygon"))), ["a"])
    assert folder.read("a", (0, 0, 50, 50)).equals(BIG)
    with pytest.raises(SlideError, match="outside the scanned area"):
        folder.read("a", (*ORIGIN, 500, 500))
