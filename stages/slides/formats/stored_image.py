"""One of the images in a file, its pyramid's levels and their stored tiles, in terms that every format shares."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from wsi_pipeline.stages.slides.slide import DECODE_ERRORS, DamagedPixels, Mpp, Region

LARGEST_STORED_TILE = 2**27  # pixels; a stored tile or strip is decoded whole


class Overlap(NamedTuple):
    """The part that a stored tile and a region share, as rows and columns of each."""

    tile: int
    in_region: tuple[slice, slice]
    in_tile: tuple[slice, slice]


@dataclass(frozen=True)
class Grid:
    """Where a picture's stored tiles lie. They are numbered along the rows. A strip is a tile of the full width."""

    width: int
    height: int
    tile_width: int
    tile_height: int

    @property
    def columns(self) -> int:
        return math.ceil(self.width / self.tile_width)

    @property
    def count(self) -> int:
        return self.columns * math.ceil(self.height / self.tile_height)

    def reduced(self, factor: int) -> Self:
        """Return the grid with every tile decoded at 1/`factor`, which must divide the tile's sides."""
        return replace(
            self,
            width=math.ceil(self.width / factor),
            height=math.ceil(self.height / factor),
            tile_width=math.ceil(self.tile_width / factor),
            tile_height=math.ceil(self.tile_height / factor),
        )

    def region(self, index: int) -> Region:
        """Return the part of the picture that a stored tile covers. At the edges that is less than a whole tile."""
        row, column = divmod(index, self.columns)
        x = column * self.tile_width
        y = row * self.tile_height
        return Region(x, y, min(self.tile_width, self.width - x), min(self.tile_height, self.height - y))

    def overlaps(self, x: int, y: int, width: int, height: int) -> Iterator[Overlap]:
        """Yield each stored tile under a region."""
        columns = list(_overlaps_along_axis(x, width, self.tile_width, self.width))
        for row, region_rows, tile_rows in _overlaps_along_axis(y, height, self.tile_height, self.height):
            first = row * self.columns
            for column, region_columns, tile_columns in columns:
                yield Overlap(first + column, (region_rows, region_columns), (tile_rows, tile_columns))


def _overlaps_along_axis(start: int, length: int, step: int, limit: int) -> Iterator[tuple[int, slice, slice]]:
    first = max(start, 0)
    end = min(start + length, limit)
    if first >= end:
        return
    for index in range(first // step, (end - 1) // step + 1):
        tile_start = index * step
        low = max(first, tile_start)
        high = min(end, tile_start + step)
        yield index, slice(low - start, high - start), slice(low - tile_start, high - tile_start)


@dataclass(frozen=True, eq=False)
class Layer:
    """A level of one image's pyramid.

    Attributes:
        grid: where its stored tiles lie.
        decode: takes a tile's index, and returns RGB, or None if nothing is stored there.
        prefetch: gets notice of the tiles that are about to be decoded.
    """

    grid: Grid
    decode: Callable[[int], np.ndarray | None]
    prefetch: Callable[[list[int]], None] = lambda indices: None

    def tile(self, index: int) -> np.ndarray | None:
        """Decode a stored tile, or raise DamagedPixels."""
        try:
            tile = self.decode(index)
        except DECODE_ERRORS as error:
            if isinstance(error, OSError) and error.errno:  # the disk's, not a codec's
                raise
            raise DamagedPixels(str(error)) from error
        region = self.grid.region(index)
        if tile is not None and (tile.shape[0] < region.height or tile.shape[1] < region.width):
            raise DamagedPixels("a stored tile has the wrong size")
        return tile

    def paint(
        self, pixels: np.ndarray, x: int, y: int, tile_of: Callable[["Layer", int], np.ndarray | None] = tile
    ) -> None:
        """Draw what is stored of the region whose corner is (x, y). `tile_of` may be a cache around `tile`."""
        overlaps = list(self.grid.overlaps(x, y, pixels.shape[1], pixels.shape[0]))
        self.prefetch([overlap.tile for overlap in overlaps])
        for overlap in overlaps:
            tile = tile_of(self, overlap.tile)
            if tile is not None:
                pixels[overlap.in_region] = tile[overlap.in_tile]


@dataclass(frozen=True)
class StoredImage:
    """An image in a file: a scan, a label, an overview or a reduced copy.

    Attributes:
        number: its place in the file, from 1.
        layers: returns its levels, finest first, or raises why it cannot be read.
        tiled: whether it is stored in tiles or has a pyramid.
        reduced: whether the file calls it a copy of another image.
        coloured: whether it has several channels.
    """

    number: int
    name: str
    width: int
    height: int
    mpp: Mpp | None
    layers: Callable[[], list[Layer]]
    tiled: bool = True
    reduced: bool = False
    coloured: bool = True

    def __str__(self) -> str:
        name = f" {self.name[:60]!r}" if self.name else ""
        resolution = f" at {self.mpp[0]:.4g} µm/px" if self.mpp else ""
        return f"image {self.number}{name} ({self.width} × {self.height}{resolution})"
