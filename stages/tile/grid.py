"""The tiles of a slide: cells of a grid anchored at the level-0 origin, kept by their share of tissue."""

import math

import numpy as np
import shapely

CLIPPED_TOGETHER = 8  # tiles


def tile_coordinates(tissue: shapely.Geometry, footprint: int, min_tissue: float, overlap: float = 0) -> np.ndarray:
    """Return the tiles' top-left corners [tiles, 2], x then y, in row order.

    Args:
        tissue: The tissue's outlines, in level-0 pixels.
        footprint: The side of a tile, in level-0 pixels.
        min_tissue: The share of a tile that must be tissue.
        overlap: The share of its side that a tile has in common with the next.
    """
    if tissue.is_empty:
        return np.empty((0, 2), np.int64)
    _, top, right, bottom = tissue.bounds
    least_area = min_tissue * footprint**2 * (1 - 1e-9)
    step = max(1, round(footprint * (1 - overlap)))
    corners = []
    for y in _grid_lines(top, bottom, footprint, step):
        row = shapely.intersection(tissue, shapely.box(-1, y, right + 1, y + footprint))
        if row.is_empty:
            continue
        xs = np.array(_grid_lines(row.bounds[0], row.bounds[2], footprint, step))
        corners += [(x, y) for x in xs[_tissue_areas(row, xs, y, footprint) >= least_area]]
    return np.array(corners, np.int64).reshape(-1, 2)


def _tissue_areas(row: shapely.Geometry, xs: np.ndarray, y: int, footprint: int) -> np.ndarray:
    """Return the tissue in each tile of a row. Clipping it to a few tiles first leaves each few edges to look at."""
    areas = []
    for few in np.array_split(xs, math.ceil(len(xs) / CLIPPED_TOGETHER)):
        stretch = shapely.intersection(row, shapely.box(few[0] - 1, y, few[-1] + footprint + 1, y + footprint))
        tiles = shapely.box(few, y, few + footprint, y + footprint)
        areas.append(shapely.area(shapely.intersection(stretch, tiles)))
    return np.concatenate(areas)


def _grid_lines(low: float, high: float, footprint: int, step: int) -> range:
    """Return where the tiles start that cover the span from `low` to `high`."""
    first = max(0, math.floor((low - footprint) / step) + 1) * step
    return range(first, math.ceil(high), step)
