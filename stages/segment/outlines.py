"""Tissue masks as polygons in level-0 pixels."""

from collections.abc import Iterable

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import MultiPolygon, Polygon


def trace(mask: NDArray[np.bool_], scale: tuple[float, float], origin: tuple[float, float] = (0, 0)) -> MultiPolygon:
    """Outline a mask along its pixels' edges.

    Args:
        mask: The tissue in an overview.
        scale: The width and height of an overview pixel, in level-0 pixels.
        origin: The overview's corner, in level-0 pixels.
    """
    # OpenCV joins pixel centres, which shaves half a pixel off every side. At twice the size,
    # each boundary pixel lies beside exactly one corner of the original grid.
    doubled = mask.astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return MultiPolygon()
    rings = [(np.asarray(contour[:, 0], np.int32) + 1) // 2 for contour in contours]
    parents = hierarchy[0, :, 3]
    holes: dict[int, list[NDArray[np.integer]]] = {int(shell): [] for shell in np.flatnonzero(parents < 0)}
    for hole in np.flatnonzero(parents >= 0):
        holes[parents[hole]].append(rings[hole])
    pieces = shapely.remove_repeated_points([Polygon(rings[shell], inner) for shell, inner in holes.items()])
    # Pixels that meet only at a corner give rings that touch themselves.
    valid = polygons_of(shapely.make_valid(pieces, method="structure"))
    return shapely.transform(MultiPolygon(valid), lambda corners: corners * scale + origin)


def polygons_of(geometries: Iterable[shapely.Geometry]) -> list[Polygon]:
    """Flatten geometries to the polygons in them, leaving out points and lines."""
    polygons = []
    for geometry in geometries:
        if isinstance(geometry, MultiPolygon | shapely.GeometryCollection):
            polygons += polygons_of(geometry.geoms)
        elif isinstance(geometry, Polygon) and not geometry.is_empty:
            polygons.append(geometry)
    return polygons
