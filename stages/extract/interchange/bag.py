"""A slide's features on their way from or to another tool."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ForeignBag:
    """Features [tiles, width] and their top-left corners [tiles, 2], in the file's row order. None means unknown.

    `coords` and `footprint` are level-0 pixels, with one exception: a STAMP bag read without `slide_mpp` is in
    pixels of its own tiles. `tile_size` and `mpp` describe the tile as it was cut. `extra` holds what is needed
    to write the source's format again.
    """

    id: str
    features: np.ndarray
    coords: np.ndarray | None = None
    footprint: int | None = None
    slide_mpp: float | None = None
    tile_size: int | None = None
    mpp: float | None = None
    encoder: str | None = None
    source: str = "pt"
    extra: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
