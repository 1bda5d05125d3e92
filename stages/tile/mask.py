"""Which of a slide's tiles a user's regions keep. Only coordinates are needed, so the slide need not be at hand."""

import numpy as np
import shapely
from numpy.typing import NDArray

# A sliver covers at most this share of a tile's area...
SLIVER_AREA = 0.02
# ...and reaches no further into the tile than this share of its side.
SLIVER_DEPTH = 1 / 16


def region_mask(
    coords: NDArray[np.integer],
    footprint: float,
    include: shapely.Geometry | None = None,
    exclude: shapely.Geometry | None = None,
    min_inside: float = 0.2,
) -> NDArray[np.bool_]:
    """Return True for each tile that is kept. All lengths are in level-0 pixels.

    Args:
        coords: The tiles' top-left corners [tiles, 2], x then y.
        footprint: The side of a tile.
        include: Only tiles in these regions are kept. None keeps all, and an empty geometry none.
        exclude: The tiles that these regions touch, beyond a sliver, are dropped.
        min_inside: The share of a tile's area that must lie in `include`.
    """
    corners = np.asarray(coords, np.float64).reshape(-1, 2)
    kept = np.ones(len(corners), bool)
    if include is not None:
        kept &= shares_inside(corners, footprint, include) >= min_inside * (1 - 1e-9)
    if exclude is not None:
        kept &= ~_touched(shapely.get_parts(exclude), corners, footprint)
    return kept


def shares_inside(coords: NDArray[np.number], footprint: float, regions: shapely.Geometry) -> NDArray[np.number]:
    """Return the share of each tile's area that lies in the regions."""
    _, tile_numbers, shares = _overlaps(shapely.get_parts(regions), np.asarray(coords, np.float64), footprint)
    return np.bincount(tile_numbers, shares, len(coords))


def tile_outlines(coords: NDArray[np.integer], footprint: int) -> shapely.MultiPolygon:
    """Return the area that tiles with these top-left corners cover. They may overlap."""
    if not len(coords):
        return shapely.MultiPolygon()
    # Joining the tiles of each row first leaves few pieces to unite.
    x, y = coords[np.lexsort(coords.T)].T
    starts_a_piece = np.r_[True, (np.diff(y) != 0) | (np.diff(x) > footprint)]
    ends_a_piece = np.r_[starts_a_piece[1:], True]
    top = y[starts_a_piece]
    pieces = shapely.box(x[starts_a_piece], top, x[ends_a_piece] + footprint, top + footprint)
    return shapely.multipolygons(shapely.get_parts(shapely.union_all(pieces)))


def _touched(regions: NDArray[np.object_], corners: NDArray[np.float64], footprint: float) -> NDArray[np.bool_]:
    """Mark the tiles that the regions overlap by more than a sliver."""
    region_numbers, tile_numbers, shares = _overlaps(regions, corners, footprint)
    margin = SLIVER_DEPTH * footprint
    centres = _squares(corners[tile_numbers] + margin, footprint - 2 * margin)
    counts = (shares > SLIVER_AREA) | shapely.intersects(regions[region_numbers], centres)

    # A narrow region along the seam between tiles is a sliver of each, yet it was drawn to remove something.
    has_effect = np.isin(region_numbers, region_numbers[counts])
    is_on_tiles = np.bincount(region_numbers, shares, len(regions)) * footprint**2 > 0.25 * shapely.area(regions)
    counts |= ~has_effect & is_on_tiles[region_numbers]

    touched = np.bincount(tile_numbers, shares, len(corners)) > SLIVER_AREA
    touched[tile_numbers[counts]] = True
    return touched


def _overlaps(
    regions: NDArray[np.object_], corners: NDArray[np.float64], footprint: float
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float64]]:
    """For each region and tile that overlap, return the region's number, the tile's, and the share of the tile."""
    tiles = _squares(corners, footprint)
    shapely.prepare(regions)
    region_numbers, tile_numbers = shapely.STRtree(tiles).query(regions, predicate="intersects")
    shares = np.ones(len(tile_numbers))
    on_edge = ~shapely.covers(regions[region_numbers], tiles[tile_numbers])
    common = shapely.intersection(regions[region_numbers[on_edge]], tiles[tile_numbers[on_edge]])
    shares[on_edge] = shapely.area(common) / footprint**2
    overlap = shares > 0
    return region_numbers[overlap], tile_numbers[overlap], shares[overlap]


def _squares(corners: NDArray[np.float64], side: float) -> NDArray[np.object_]:
    x, y = corners.T
    return np.asarray(shapely.box(x, y, x + side, y + side), object)
