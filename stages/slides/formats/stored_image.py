"""One of the images in a file, in terms that every format shares."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from wsi_pipeline.stages.slides.formats.grid import Grid
from wsi_pipeline.stages.slides.slide import DECODE_ERRORS, DamagedPixels, Mpp

LARGEST_STORED_TILE = 2**27  # pixels; a stored tile or strip is decoded whole


@dataclass(frozen=True, eq=False)
class Layer:
    """A pyramid level. `decode` gives a tile as RGB or RGBA, or None if none is stored. `expect` gets notice first."""

    grid: Grid
    decode: Callable[[int], np.ndarray | None]
    expect: Callable[[list[int]], None] = lambda indices: None

    def tile(self, index: int) -> np.ndarray | None:
        """Return RGB, white where it was transparent."""
        try:
            tile = self.decode(index)
        except DECODE_ERRORS as error:
            if isinstance(error, OSError) and error.errno:  # the disk's, not a codec's
                raise
            raise DamagedPixels(str(error)) from error
        if tile is None:
            return None
        grid, (x, y) = self.grid, self.grid.corner(index)
        if len(tile) < min(grid.tile_height, grid.height - y) or tile.shape[1] < min(grid.tile_width, grid.width - x):
            raise DamagedPixels("a stored tile has the wrong size")
        if tile.shape[2] == 4:
            alpha = tile[..., 3:] / np.float32(255)
            return np.rint(tile[..., :3] * alpha + np.float32(255) * (1 - alpha)).astype(np.uint8)
        return tile

    def paint(
        self, pixels: np.ndarray, x: int, y: int, tile_of: Callable[["Layer", int], np.ndarray | None] = tile
    ) -> None:
        """Draw what is stored of the region whose corner is (x, y). `tile_of` may be a cache around `tile`."""
        overlaps = list(self.grid.overlaps(x, y, pixels.shape[1], pixels.shape[0]))
        self.expect([index for index, _, _ in overlaps])
        for index, target, source in overlaps:
            if (tile := tile_of(self, index)) is not None:
                pixels[target] = tile[source]


@dataclass(frozen=True)
class StoredImage:
    """`layers` gives its levels, finest first, or says why it cannot be read. `number` counts from 1.

    `tiled` is for an image in tiles or with a pyramid. `reduced` is for one that the file calls a copy of another.
    """

    number: int
    name: str
    width: int
    height: int
    mpp: Mpp
    layers: Callable[[], list[Layer]]
    tiled: bool = True
    reduced: bool = False
    coloured: bool = True

    def __str__(self) -> str:
        name, mpp = f" {self.name[:60]!r}" * bool(self.name), f" at {self.mpp[0]:.4g} µm/px" if self.mpp else ""
        return f"image {self.number}{name} ({self.width} × {self.height}{mpp})"
