"""Regions in the XML of ImageScope, which counts from the scanned area, and of ASAP, which counts from level 0."""

from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser, parse

import numpy as np
import shapely

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.tile.regions.region import Region, class_names, enclosed_areas

LARGEST_MB = 100
# ImageScope's other types are arrows, rulers and counters.
IMAGESCOPE_SHAPES = {"0": "polygon", "1": "rectangle", "2": "ellipse"}

# ASAP has no holes, so the CAMELYON data sets outline normal tissue within a tumour in groups of its own.
CAMELYON16_TUMOUR = class_names("_0", "_1", "Tumor")
CAMELYON16_HOLES = class_names("_2", "Exclusion")
CAMELYON17_TUMOUR = class_names("metastases")
CAMELYON17_HOLES = class_names("normal")


class _NoDoctype(TreeBuilder):
    """Refuses a DOCTYPE, whose entities can name other files or expand without end."""

    def doctype(self, *declared: str) -> None:
        raise ValueError("it has a DOCTYPE, which neither writes")


def xml_regions(path: Path, origin: tuple[float, float]) -> list[Region]:
    """Read the annotations in an XML file. `origin` is the corner of the slide's scanned area."""
    if path.stat().st_size > LARGEST_MB * 2**20:
        raise SlideError(f"{path} is over {LARGEST_MB} MB; save only the regions in it, without detected cells")
    try:
        root = parse(path, XMLParser(target=_NoDoctype())).getroot()
        if root.tag == "Annotations":
            return _imagescope_regions(root, origin)
        if root.tag == "ASAP_Annotations":
            return _asap_regions(root)
        raise ValueError(f"it starts with <{root.tag[:60]}>")
    except (ParseError, ValueError, LookupError, shapely.errors.ShapelyError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        remedy = "save the annotations again from ImageScope or ASAP, or export them from QuPath as GeoJSON"
        raise SlideError(f"{path} is not ImageScope's or ASAP's XML ({cause}); {remedy}") from error


def _imagescope_regions(root: Element, origin: tuple[float, float]) -> list[Region]:
    """Read every layer. A region's classes are its own text, and its layer's name and description."""
    regions = []
    for number, layer in enumerate(root.findall("Annotation")):
        if layer.find("Regions") is None:
            raise KeyError("Regions")
        name = layer.get("Name") or f"Layer {layer.get('Id', number + 1)}"
        descriptions = [item.get("Value") for item in layer.findall("Attributes/Attribute[@Name='Description']")]
        elements = layer.findall("Regions/Region")
        # A layer of nothing but negative regions can only be meant for the other layers.
        only_holes = all(element.get("NegativeROA") == "1" for element in elements)
        for element in elements:
            kind = element.get("Type", "0")
            areas = _areas(IMAGESCOPE_SHAPES.get(kind, kind.lower()), element.findall("Vertices/*"), origin)
            if element.get("NegativeROA") == "1":
                regions.append(Region(areas, is_hole=True, layer=None if only_holes else number))
            else:
                regions.append(Region(areas, class_names(name, *descriptions, element.get("Text")), layer=number))
    return regions


def _asap_regions(root: Element) -> list[Region]:
    """Read every annotation. Its classes are its group and the groups around that one, or else its name."""
    parents = {group.get("Name"): group.get("PartOfGroup") for group in root.iter("Group")}
    regions = []
    for annotation in root.iter("Annotation"):
        groups: list[str | None] = []
        group = annotation.get("PartOfGroup")
        while group not in (None, "None", *groups):
            groups.append(group)
            group = parents.get(group)
        points = sorted(annotation.iter("Coordinate"), key=lambda point: int(point.get("Order", 0)))
        areas = _areas(annotation.get("Type", "polygon").lower(), points, origin=(0, 0))
        regions.append(Region(areas, class_names(*groups) or class_names(annotation.get("Name"))))
    return _with_camelyon_holes(regions)


def _with_camelyon_holes(regions: list[Region]) -> list[Region]:
    """Mark as holes the regions that either CAMELYON would mean as such."""
    classes = {name for region in regions for name in region.classes}
    hole_classes: set[str] = set()
    if classes & CAMELYON16_TUMOUR:
        hole_classes |= CAMELYON16_HOLES
    if classes & CAMELYON17_TUMOUR:
        hole_classes |= CAMELYON17_HOLES
    others = [area for region in regions if not region.classes & CAMELYON16_HOLES for area in region.areas]

    def is_hole(region: Region) -> bool:
        if region.classes & hole_classes:
            return True
        if not region.classes & CAMELYON16_HOLES:
            return False
        # Others have borrowed these names, for holes in groups of their own or for areas to exclude.
        drawn = shapely.union_all(region.areas)
        return any(drawn.intersection(other).area > drawn.area / 2 for other in others)

    return [replace(region, is_hole=is_hole(region)) for region in regions]


def _areas(kind: str, points: list[Element], origin: tuple[float, float]) -> list[shapely.Polygon]:
    """Return what one shape encloses. An ellipse or a rectangle may be given as two opposite corners."""
    # Both programs write a decimal comma where the computer's language has one.
    corners = np.array([[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in points])
    if kind == "ellipse" and len(corners) == 2:
        angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
        radii = (corners[1] - corners[0]) / 2
        corners = corners.mean(axis=0) + radii * np.column_stack([np.cos(angles), np.sin(angles)])
    elif kind == "rectangle" and len(corners) == 2:
        (left, top), (right, bottom) = corners
        corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    if kind not in ("polygon", "rectangle", "ellipse", "spline") or len(corners) < 3:
        return []
    with np.errstate(invalid="ignore"):
        return enclosed_areas(shapely.Polygon(corners), origin)
