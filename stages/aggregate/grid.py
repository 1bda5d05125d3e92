"""Tile positions as integer grid cells, which is how aggregators see them."""

import math
from itertools import count, product

import numpy as np

SLIDE_GAP = 16  # empty rows between a patient's slides


def grid_cells(coords: np.ndarray, footprint: int | None) -> np.ndarray:
    """Return one distinct (x, y) cell for each distinct tile position.

    Other tools overlap tiles or start a new grid in each piece of tissue. Tiles that then round to
    one cell move to the nearest free one.
    """
    offsets = coords.astype(np.int64) - coords.min(axis=0)
    if footprint and not (offsets % footprint).any():
        return offsets // footprint
    cells = np.rint(offsets / grid_step(offsets, footprint)).astype(np.int64)
    taken: set[tuple[int, int]] = set()
    crowded = []
    for index in np.lexsort(offsets.T):
        cell = (int(cells[index, 0]), int(cells[index, 1]))
        if cell in taken:
            crowded.append((index, cell))
        taken.add(cell)
    for index, cell in crowded:
        free = _nearest_free(cell, taken)
        cells[index] = free
        taken.add(free)
    return cells - cells.min(axis=0)


def side_by_side(slides: list[np.ndarray]) -> np.ndarray:
    """Stack several slides' cells so far apart that no tile neighbours another slide's."""
    top = 0
    shifted = []
    for cells in slides:
        shifted.append(cells + np.array([0, top]))
        top += int(cells[:, 1].max()) + 1 + SLIDE_GAP
    return np.concatenate(shifted)


def square_cells(tiles: int) -> np.ndarray:
    """Fill a square row by row, for a slide whose tiles have no coordinates."""
    rows, columns = np.divmod(np.arange(tiles), int(np.ceil(np.sqrt(tiles))))
    return np.stack([columns, rows], axis=1)


def grid_step(offsets: np.ndarray, footprint: int | None) -> int:
    """Return the grid's step: the commonest gap along a row, and at most a tile's side."""
    steps = np.diff(offsets[np.lexsort(offsets.T)], axis=0)
    gaps = steps[steps[:, 1] == 0, 0]
    if not len(gaps):
        return footprint or max(1, int(np.abs(steps).max(axis=1).min(initial=2**31)))
    values, counts = np.unique(gaps, return_counts=True)
    commonest = int(values[counts.argmax()])
    return min(commonest, footprint or commonest)


def _nearest_free(cell: tuple[int, int], taken: set[tuple[int, int]]) -> tuple[int, int]:
    candidates = (
        (cell[0] + dx, cell[1] + dy)
        for reach in count(1)
        for dx, dy in sorted(product(range(-reach, reach + 1), repeat=2), key=lambda step: math.hypot(*step))
    )
    return next(candidate for candidate in candidates if candidate not in taken)
