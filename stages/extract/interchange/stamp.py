"""Where the tiles of a STAMP file lie.

STAMP 2 gives corners in microns, and states the tile's size. STAMP 1 counts in pixels of a shrunken slide, 224 to a
tile. Its files state neither how many microns that is, which `info.json` beside them does, nor which axis comes first.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.extract.interchange.bag import ForeignBag, checked_coords, stated_size

TILE_PIXELS = 224
UNKNOWN_RESOLUTION = (
    "STAMP files do not record the slide's resolution. The tile grid is right, so training is unaffected, but "
    "positions are not level-0 pixels: import with --slide-mpp to lay attention maps over the slides."
)
UNKNOWN_TILE_SIZE = (
    "STAMP 1 files do not record a tile's size in microns, and no info.json lies beside them. The tile grid is right, "
    "so training is unaffected. To place the tiles on the slides, import with both --tile-microns and --slide-mpp."
)
UNKNOWN_AXES = (
    "STAMP 1 saves either (x, y) or (row, column), and the order of some files' tiles does not tell which. "
    "They are taken as (x, y): compare their maps with the slides."
)


def states_tile_size(attributes: dict[str, Any]) -> bool:
    """Tell from its root attributes whether a STAMP file says how many microns wide its tiles are."""
    return "tile_size_um" in attributes or "tile_size" in attributes


def with_stamp_geometry(
    bag: ForeignBag, path: Path, coords: np.ndarray | None, attributes: dict[str, Any], tile_microns: float | None
) -> ForeignBag:
    """Give a bag the positions and the tile size of its STAMP file.

    Args:
        coords: The file's coordinates, as they are stored.
        attributes: The file's root attributes.
        tile_microns: A tile's side as the user gives it, for a file that does not state it.
    """
    if states_tile_size(attributes):
        tile_microns = float(attributes.get("tile_size_um") or attributes["tile_size"])
    elif tile_microns is None:
        tile_microns = _microns_in_info(path)
    tile_size = stated_size(attributes.get("tile_size_px")) or TILE_PIXELS
    bag = replace(
        bag,
        source="stamp",
        tile_size=tile_size,
        mpp=tile_microns / tile_size if tile_microns else None,
        encoder=str(attributes["extractor"]) if "extractor" in attributes else None,
        extra={"attributes": attributes},
    )
    if coords is None:
        return bag

    coords = checked_coords(path, coords, len(bag.features)).astype(float)
    if attributes.get("unit", "um" if "tile_size_um" in attributes else None) == "um":
        if not tile_microns:
            raise SlideError(f"{path} does not state its tiles' size in microns. Give it with --tile-microns.")
        return _placed(bag, coords, tile_microns, tile_size)
    if "unit" in attributes or (np.diff(coords, axis=0) % TILE_PIXELS).any():
        raise SlideError(f"{path} does not state its coordinates in microns (unit='um'). Extract it again with STAMP.")

    # STAMP 1 walks a slide row by row, so the coordinate that changes slowly is y.
    rows_first = _is_sorted(coords)
    columns_first = _is_sorted(coords[:, ::-1])
    if rows_first and not columns_first and "extractor" in attributes:
        coords = coords[:, ::-1]
    elif (rows_first or not columns_first) and (coords[:, 0] != coords[:, 1]).any():
        bag = bag.with_warning(UNKNOWN_AXES)
    if not tile_microns:
        bag = replace(bag, coords=np.rint(coords).astype(np.int64), footprint=TILE_PIXELS, slide_mpp=None)
        return bag.with_warning(UNKNOWN_TILE_SIZE)
    return _placed(bag, coords * (tile_microns / TILE_PIXELS), tile_microns, tile_size)


def _placed(bag: ForeignBag, microns: np.ndarray, tile_microns: float, tile_size: int) -> ForeignBag:
    """Turn microns into the slide's pixels if its resolution is known, and else into the tiles' own."""
    microns_per_unit = bag.slide_mpp or tile_microns / tile_size
    bag = replace(
        bag,
        coords=np.rint(microns / microns_per_unit).astype(np.int64),
        footprint=round(tile_microns / microns_per_unit),
        # Whole pixels lose a fraction of a micron. A grid has few distinct positions, so they are kept exactly.
        extra=bag.extra | {"microns_per_unit": microns_per_unit, "microns": np.unique(microns).tolist()},
    )
    return bag if bag.slide_mpp else bag.with_warning(UNKNOWN_RESOLUTION)


def _is_sorted(points: np.ndarray) -> bool:
    """Tell whether points are in order of their first coordinate, and then of their second."""
    return points.tolist() == sorted(points.tolist())


def _microns_in_info(path: Path) -> float | None:
    """Return the tile size in the info.json that STAMP 1 writes beside its feature files."""
    try:
        microns = float(json.loads(path.with_name("info.json").read_bytes())["microns"])
    except (OSError, ValueError, LookupError, TypeError):  # The name is a common one: the file may be anyone's.
        return None
    return microns if 0 < microns < np.inf else None
