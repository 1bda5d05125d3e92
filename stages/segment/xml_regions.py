"""Regions in the XML of ImageScope, which counts from the scanned bounds, and of ASAP, which counts from level 0."""

from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser, parse

import numpy as np
import shapely

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.segment.regions import Region, class_names, enclosed

LARGEST_MB = 100
REMEDY = "save the annotations again from ImageScope or ASAP, or export them from QuPath as GeoJSON"
# ImageScope's other types are arrows, rulers and counters.
IMAGESCOPE_SHAPES = {"0": "polygon", "1": "rectangle", "2": "ellipse"}
# ASAP has no negative regions. CAMELYON marks normal tissue within a tumour by these groups.
ASAP_HOLES = class_names("Exclusion", "_2")


class _NoDoctype(TreeBuilder):
    """Entities can name other files or expand without end, and only a DOCTYPE can declare one."""

    def doctype(self, *declared: str) -> None:
        raise ValueError("it has a DOCTYPE, which neither writes")


def xml_regions(path: Path, origin: tuple[float, float]) -> list[Region]:
    try:
        if path.stat().st_size > LARGEST_MB << 20:
            raise SlideError(f"{path} is over {LARGEST_MB} MB; save only the regions in it, without detected cells")
        root = parse(path, XMLParser(target=_NoDoctype())).getroot()
        if root.tag not in ("Annotations", "ASAP_Annotations"):
            raise ValueError(f"it starts with <{root.tag[:60]}>")
        return _imagescope(root, origin) if root.tag == "Annotations" else _asap(root)
    except OSError as error:
        raise SlideError(f"cannot read the regions in {path}: {error.strerror}") from error
    except (ParseError, ValueError, LookupError, shapely.errors.ShapelyError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise SlideError(f"{path} is not ImageScope's or ASAP's XML ({cause}); {REMEDY}") from error


def _imagescope(root: Element, origin: tuple[float, float]) -> list[Region]:
    """A region answers to its own text, and to its layer's name and description."""
    regions = []
    for number, layer in enumerate(root.findall("Annotation")):
        if layer.find("Regions") is None:
            raise KeyError("Regions")
        described = [each.get("Value") for each in layer.findall("Attributes/Attribute[@Name='Description']")]
        names = [layer.get("Name") or f"Layer {layer.get('Id', number + 1)}", *described]
        drawn = {each: each.get("NegativeROA") == "1" for each in layer.findall("Regions/Region")}
        for region, negative in drawn.items():
            kind = region.get("Type", "0")
            areas = _areas(IMAGESCOPE_SHAPES.get(kind, kind.lower()), region.findall("Vertices/*"), origin)
            classes = frozenset() if negative else class_names(*names, region.get("Text"))
            regions.append(Region(areas, classes, negative, None if all(drawn.values()) else number))
    return regions


def _asap(root: Element) -> list[Region]:
    """A region answers to its group and to the groups that hold that one, or to its name if it has none."""
    parents = {group.get("Name"): group.get("PartOfGroup") for group in root.iter("Group")}
    regions = []
    for annotation in root.iter("Annotation"):
        groups, group = list[str | None](), annotation.get("PartOfGroup")
        while group not in (None, "None", *groups):
            groups.append(group)
            group = parents.get(group)
        points = sorted(annotation.iter("Coordinate"), key=lambda point: int(point.get("Order", 0)))
        areas = _areas(annotation.get("Type", "polygon").lower(), points, (0, 0))
        regions.append(Region(areas, class_names(*groups or [annotation.get("Name")])))
    others = shapely.union_all([area for each in regions if not each.classes & ASAP_HOLES for area in each.areas])
    return [
        replace(each, negative=any(map(others.intersects, each.areas))) if each.classes & ASAP_HOLES else each
        for each in regions
    ]


def _areas(kind: str, points: list[Element], origin: tuple[float, float]) -> list[shapely.Polygon]:
    # Both programs write a decimal comma where the computer's language has one.
    corners = np.array([[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in points])
    if kind == "ellipse" and len(corners) == 2:  # the corners of the box around it
        turn = np.linspace(0, 2 * np.pi, 128, endpoint=False)
        corners = corners.mean(axis=0) + np.c_[np.cos(turn), np.sin(turn)] * (corners[1] - corners[0]) / 2
    elif kind == "rectangle" and len(corners) == 2:
        (left, top), (right, bottom) = corners
        corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    if kind not in ("polygon", "rectangle", "ellipse", "spline") or len(corners) < 3:
        return []
    with np.errstate(invalid="ignore"):
        return enclosed([shapely.Polygon(corners)], origin)
