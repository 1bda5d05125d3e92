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

from wsi_pipeline.stages.slides.formats.codecs import shrink
from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.reading.plane import LARGEST_REDUCTION, Plane, coarsest_level
from wsi_pipeline.stages.slides.slide import DamagedPixels, Slide

TILE = 256
DECODED_BYTES = 32 << 20
COARSE_TILES = 256
SMALLEST_DAMAGE = 64  # pixels of a plane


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
        self._coarse_lock = threading.RLock()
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
        if reduction < LARGEST_REDUCTION:
            return _read(self._plane(stored, reduction), x, y, size, scale)
        # These cost the most, and every coarser level is made of them, so no two threads may make the same one.
        with self._coarse_lock:
            if (pixels := self._coarse.get((level, column, row))) is None:
                near = scale < 1.9 * reduction * self.slide.levels[stored].downsample
                plane = self._plane(stored, reduction)
                pixels = _read(plane, x, y, size, scale) if near else self._from_finer(level, column, row)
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
    pixels = _around_damage(plane, left, top, width, height)
    return pixels if (width, height) == size else cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def _around_damage(plane: Plane, x: int, y: int, width: int, height: int) -> np.ndarray:
    """Read what can be decoded, and stripe the rest so that nobody takes it for glass."""
    try:
        return plane.read(x, y, width, height)
    except DamagedPixels:
        if max(width, height) <= SMALLEST_DAMAGE:
            stripes = np.add.outer(np.arange(y, y + height), np.arange(x, x + width)) // 8 % 2
            return np.repeat((90 + 90 * stripes).astype(np.uint8)[..., None], 3, axis=2)
    if width >= height:
        halves = (x, y, width // 2, height), (x + width // 2, y, width - width // 2, height)
    else:
        halves = (x, y, width, height // 2), (x, y + height // 2, width, height - height // 2)
    return np.concatenate([_around_damage(plane, *half) for half in halves], axis=int(width >= height))
