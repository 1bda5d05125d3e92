"""A slide as a Deep Zoom pyramid of its whole level 0, so that a position in one is the same in the other."""

import math
import mmap
import os
import threading
import weakref
from collections import OrderedDict
from contextlib import ExitStack

import cv2
import numpy as np

from wsi_pipeline.stages.slides.codecs import shrink
from wsi_pipeline.stages.slides.direct import open_plane
from wsi_pipeline.stages.slides.plane import LARGEST_REDUCTION, Plane, coarsest_level
from wsi_pipeline.stages.slides.slide import Slide

TILE = 256
DECODED_BYTES = 32 << 20
COARSE_TILES = 256


class DeepZoom:
    """Level `top` is the slide's level 0, and each level below it is half as wide. Any thread may read.

    It closes the slide once nothing uses it any more.
    """

    def __init__(self, slide: Slide) -> None:
        self.slide, self.width, self.height = slide, slide.levels[0].width, slide.levels[0].height
        self.top = (max(self.width, self.height) - 1).bit_length()
        self._planes: dict[tuple[int, int], Plane] = {}
        self._coarse: OrderedDict[tuple[int, int, int], np.ndarray] = OrderedDict()
        self._decoded, self._lock, self._open = mmap.mmap(-1, DECODED_BYTES), threading.Lock(), ExitStack()
        self._open.enter_context(slide)
        weakref.finalize(self, self._open.close)

    def descriptor(self) -> str:
        return (
            '<?xml version="1.0" encoding="UTF-8"?>'
            f'<Image xmlns="http://schemas.microsoft.com/deepzoom/2008" Format="jpeg" Overlap="0" TileSize="{TILE}">'
            f'<Size Width="{self.width}" Height="{self.height}"/></Image>'
        )

    def tile_size(self, level: int, column: int, row: int) -> tuple[int, int] | None:
        """Return a tile's width and height, or None if the pyramid has no such tile."""
        if not 0 <= level <= self.top or min(column, row) < 0:
            return None
        scale = 2 ** (self.top - level)
        width, height = -(-self.width // scale) - column * TILE, -(-self.height // scale) - row * TILE
        return (min(width, TILE), min(height, TILE)) if min(width, height) > 0 else None

    def tile(self, level: int, column: int, row: int) -> np.ndarray | None:
        if not (size := self.tile_size(level, column, row)):
            return None
        scale = 2 ** (self.top - level)
        span, (left, top, width, height) = TILE * scale, self.slide.bounds
        x, y = column * span, row * span
        if not (left - span < x < left + width and top - span < y < top + height):
            return self.slide.blank(*size)  # Nothing was scanned there.
        stored, reduction = _choice(self.slide, scale)
        if (pixels := self._coarse.get((level, column, row))) is not None:
            return pixels
        if scale > 1.9 * reduction * self.slide.levels[stored].downsample:
            pixels = self._from_finer(level, column, row)
        else:
            pixels = _read(self._plane(stored, reduction), x, y, size, scale)
        if reduction == LARGEST_REDUCTION:  # These cost the most, and every coarser level is made of them.
            with self._lock:
                self._coarse[level, column, row] = pixels
                if len(self._coarse) > COARSE_TILES:
                    self._coarse.popitem(last=False)
        return pixels

    def _from_finer(self, level: int, column: int, row: int) -> np.ndarray:
        """Where the file has no level nearly this coarse, four tiles at a time keep the memory bounded."""
        rows = [[self.tile(level + 1, 2 * column + across, 2 * row + down) for across in (0, 1)] for down in (0, 1)]
        strips = [np.hstack(found) for tiles in rows if (found := [tile for tile in tiles if tile is not None])]
        return shrink(np.vstack(strips), 2)

    def _plane(self, level: int, reduction: int) -> Plane:
        with self._lock:
            if (level, reduction) not in self._planes:
                plane = self._open.enter_context(open_plane(self.slide, level, reduction))
                plane.share_through(self._decoded, os.urandom(16))  # one bounded cache for all of the planes
                self._planes[level, reduction] = plane
            return self._planes[level, reduction]


def read_square(slide: Slide, x: int, y: int, footprint: int, side: int) -> np.ndarray:
    """Return a square of level-0 pixels as a picture `side` wide."""
    scale = footprint / side
    return _read(Plane(slide, *_choice(slide, scale)), x, y, (side, side), scale)


def _choice(slide: Slide, scale: float) -> tuple[int, int]:
    """Return the stored level and its reduction that are nearest to a scale, and no coarser."""
    level = coarsest_level(slide, scale)
    halvings = math.floor(math.log2(max(1, 1.01 * scale / slide.levels[level].downsample)))
    return level, min(2**halvings, LARGEST_REDUCTION)


def _read(plane: Plane, x: int, y: int, size: tuple[int, int], scale: float) -> np.ndarray:
    left, top = round(x / plane.downsample), round(y / plane.downsample)
    width, height = (max(1, round(side * scale / plane.downsample)) for side in size)
    pixels = plane.read(left, top, width, height)
    return pixels if (width, height) == size else cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
