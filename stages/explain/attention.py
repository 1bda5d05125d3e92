"""What is made of per-tile attention: ranks, QuPath objects, and the tiles that a share keeps."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import shapely

Strategy = Literal["top", "random", "bottom"]
STRATEGIES: tuple[Strategy, ...] = ("top", "random", "bottom")
SHARES = (0.01, 0.05, 0.1, 0.25, 0.5)


def percentiles(attention: np.ndarray) -> np.ndarray:
    """Return each tile's rank from 0 to 100. Equal weights share a rank, so uniform attention is 50 throughout."""
    ordered = np.sort(attention)
    return 50 * (np.searchsorted(ordered, attention) + np.searchsorted(ordered, attention, "right")) / len(attention)


def retained(attention: np.ndarray, share: float, strategy: Strategy, rng: np.random.Generator) -> np.ndarray:
    """Return the rows of the most attended, least attended or random `share` of tiles, rounded up."""
    # Shuffling first breaks ties at random. Stored order would favour the top of the slide.
    order = rng.permutation(len(attention))
    if strategy != "random":
        order = order[np.argsort(attention[order] * (-1 if strategy == "top" else 1), kind="stable")]
    return np.sort(order[: math.ceil(share * len(attention) - 1e-9)])


def tiles_in(regions: shapely.Geometry, coords: np.ndarray, footprint: int) -> np.ndarray:
    """Tell which tiles have their centre in the regions or, for a region too small for that, touch it."""
    inside = np.zeros(len(coords), bool)
    squares = shapely.STRtree(shapely.box(*coords.T, *(coords + footprint).T))
    for region in shapely.get_parts(regions):
        touching = squares.query(region, "intersects")
        centred = touching[shapely.contains_xy(region, *(coords[touching] + footprint / 2).T)]
        inside[centred if len(centred) else touching] = True
    return inside


def attention_geojson(
    coords: np.ndarray,
    footprint: int,
    attention: np.ndarray,
    ranks: np.ndarray,
    origin: tuple[int, int],
    more: Mapping[str, np.ndarray] | None = None,
) -> dict[str, Any]:
    """Return QuPath tiles with attention, and `more`, as measurements. QuPath counts from the bounds' `origin`."""
    ring = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * footprint - np.array(origin)
    columns = {"attention": attention, "attention percentile": ranks, **(more or {})}
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [(corner + ring).tolist()]},
            "properties": {"objectType": "tile", "measurements": dict(zip(columns, values, strict=True))},
        }
        for corner, values in zip(coords, np.column_stack([*columns.values()]).tolist(), strict=True)
    ]
    return {"type": "FeatureCollection", "origin": list(origin), "features": features}
