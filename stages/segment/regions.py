"""What a user drew on a slide, whichever program saved it, and the area that it adds up to."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from shapely import MultiPolygon, Polygon

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.segment.outlines import polygons_of


@dataclass(frozen=True)
class Region:
    """One annotation, in level-0 pixels. A point or a line has no `areas`.

    A `negative` one is a hole in the regions of its `layer`, or in those of every layer if it has none.
    """

    areas: list[Polygon]
    classes: frozenset[str] = frozenset()
    negative: bool = False
    layer: int | None = None


def enclosed(shapes: Iterable[shapely.Geometry], origin: tuple[float, float]) -> list[Polygon]:
    """Return what shapes that count from `origin` enclose. Rings that cross themselves are repaired."""
    drawn = np.array(polygons_of(shapes), object)
    if not np.isfinite(shapely.get_coordinates(drawn)).all():
        raise ValueError("it has coordinates that are not finite numbers")
    return polygons_of(shapely.make_valid(shapely.transform(drawn, lambda points: points + origin), method="structure"))


def class_names(*names: object) -> frozenset[str]:
    """Return names as they are compared: letter case and the spaces around them do not count."""
    return frozenset(name.strip().casefold() for name in names if isinstance(name, str) and name.strip())


def merge_regions(regions: Sequence[Region], path: Path, classes: Collection[str] = ()) -> MultiPolygon:
    """Return the union of a file's regions, or of those of some classes, less their holes."""
    wanted = class_names(*classes)
    if regions and not wanted and not any(each.areas and not each.negative for each in regions):
        held = "negative regions" if any(each.areas for each in regions) else "points or lines"
        raise SlideError(f"{path} holds only {held}, which enclose nothing; draw the regions as closed shapes")
    holes = [each for each in regions if each.negative and not each.classes & wanted]
    areas = []
    for region in regions:
        if region.classes & wanted if wanted else not region.negative:
            own = [hole for each in holes if each.layer in (None, region.layer) for hole in each.areas]
            for area in region.areas:
                # What is drawn inside a hole is an island in it.
                cuts = [hole for hole in own if hole.intersects(area) and not hole.covers(area)]
                areas.append(area.difference(shapely.union_all(cuts)) if cuts else area)
    return MultiPolygon(polygons_of([shapely.union_all(areas)]))
