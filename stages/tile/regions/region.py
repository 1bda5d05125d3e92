"""One annotation, whichever program saved it."""

from dataclasses import dataclass

import numpy as np
import shapely
from shapely import Polygon

from wsi_pipeline.stages.segment.outlines import polygons_of


@dataclass(frozen=True)
class Region:
    """One annotation, in level-0 pixels.

    Attributes:
        areas: What it encloses. A point or a line has none.
        classes: The names by which a user can choose it, as `class_names` gives them.
        is_hole: Whether it is cut out of other regions, rather than being one.
        layer: A hole is cut out of the regions of its own layer, or out of all regions if it has none.
    """

    areas: list[Polygon]
    classes: frozenset[str] = frozenset()
    is_hole: bool = False
    layer: int | None = None


def enclosed_areas(shape: shapely.Geometry, origin: tuple[float, float]) -> list[Polygon]:
    """Return what a shape encloses, in level-0 pixels. Rings that cross themselves are repaired.

    Args:
        shape: The shape as it was saved.
        origin: The level-0 position from which its coordinates count.
    """
    drawn = np.array(polygons_of([shape]), object)
    if not np.isfinite(shapely.get_coordinates(drawn)).all():
        raise ValueError("it has coordinates that are not finite numbers")
    placed = shapely.transform(drawn, lambda points: points + origin)
    return polygons_of(shapely.make_valid(placed, method="structure"))


def class_names(*names: str | None) -> frozenset[str]:
    """Return names as they are compared: letter case and the spaces around them do not count."""
    return frozenset(name.strip().casefold() for name in names if name and name.strip())
