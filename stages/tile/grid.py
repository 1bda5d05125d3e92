"""The tiles of a slide: cells of a grid anchored at the level-0 origin, kept by their share of tissue."""

import math

import numpy as np
import shapely


def tile_coordinates(tissue: shapely.Geometry, footprint: int, min_tissue: float) -> np.ndarray:
    """Return top-left corners [tiles, 2], x then y, in row order."""
    corners = []
    least = min_tissue * footprint**2 * (1 - 1e-9)
    for y in _steps(tissue, 1, footprint):
        # Clipping a row first leaves each tile few edges to look at.
        row = shapely.intersection(tissue, shapely.box(-1, y, tissue.bounds[2] + 1, y + footprint))
        xs = np.array(_steps(row, 0, footprint))
        areas = shapely.area(shapely.intersection(row, shapely.box(xs, y, xs + footprint, y + footprint)))
        corners += [(x, y) for x in xs[areas >= least]]
    return np.array(corners, np.int64).reshape(-1, 2)


def _steps(shape: shapely.Geometry, axis: int, footprint: int) -> range:
    if shape.is_empty:
        return range(0)
    low, high = shape.bounds[axis], shape.bounds[axis + 2]
    return range(max(0, math.floor(low / footprint)) * footprint, math.ceil(high), footprint)
