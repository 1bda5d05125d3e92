"""Read one region file, and add its annotations up to one area."""

from collections.abc import Collection
from pathlib import Path

import shapely
from shapely import MultiPolygon, Polygon

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.segment.outlines import polygons_of
from wsi_pipeline.stages.tile.regions.geojson import geojson_regions
from wsi_pipeline.stages.tile.regions.region import Region, class_names
from wsi_pipeline.stages.tile.regions.xml_formats import xml_regions


def read_region_file(path: Path, origin: tuple[float, float] = (0, 0), classes: Collection[str] = ()) -> MultiPolygon:
    """Return the union of a file's regions, less their holes, in level-0 pixels.

    Args:
        path: GeoJSON, or the XML of ImageScope or ASAP.
        origin: The corner of the slide's scanned area, in level-0 pixels.
        classes: If any are given, only regions of these classes count.
    """
    regions = read_annotations(path, origin)
    wanted = class_names(*classes)
    if wanted:
        chosen = [region for region in regions if region.classes & wanted]
        present = chosen
    else:
        chosen = [region for region in regions if not region.is_hole]
        present = regions
    if present and not any(region.areas for region in chosen):
        held = "negative regions" if any(region.areas for region in present) else "points or lines"
        of_classes = " of these classes" if wanted else ""
        raise SlideError(
            f"{path} holds only {held}{of_classes}, which enclose nothing; draw the regions as closed shapes"
        )

    holes = [region for region in regions if region.is_hole and not region.classes & wanted]
    areas = [area for region in chosen for area in _without_holes(region, holes)]
    return MultiPolygon(polygons_of([shapely.union_all(areas)]))


def read_annotations(path: Path, origin: tuple[float, float] = (0, 0)) -> list[Region]:
    """Return a file's annotations one by one. `origin` is the corner of the slide's scanned area."""
    reader = xml_regions if path.suffix.lower() == ".xml" else geojson_regions
    try:
        return reader(path, origin)
    except OSError as error:
        raise SlideError(f"cannot read the regions in {path}: {error.strerror}") from error


def _without_holes(region: Region, holes: list[Region]) -> list[Polygon]:
    """Cut the holes out of a region. A region that was drawn inside a hole is an island, and stays whole."""
    own_holes = [area for hole in holes if hole.layer in (None, region.layer) for area in hole.areas]
    remains = []
    for area in region.areas:
        cuts = [hole for hole in own_holes if hole.intersects(area) and not hole.covers(area)]
        remains.append(area.difference(shapely.union_all(cuts)) if cuts else area)
    return remains
