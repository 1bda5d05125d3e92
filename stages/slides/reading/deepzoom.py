"""A slide as a Deep Zoom pyramid for the viewer. It covers all of level 0, so positions are the same in both."""

import math
import mmap
import os
import threading
import weakref
from typing import NamedTuple

import cv2
import numpy as np
from cachetools import LRUCache

from wsi_pipeline.stages.slides.formats.codecs import shrink
from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.reading.plane import LARGEST_REDUCTION, Plane, coarsest_level
from wsi_pipeline.stages.slides.slide import DamagedPixels, Region, Slide

TILE = 256
DECODED_BYTES = 32 << 20
COARSE_TILES = 256
SMALLEST_DAMAGE = 64  # pixels of a plane


class _PlaneChoice(NamedTuple):
    level: int
    reduction: int


class DeepZoom:
    """A pyramid whose level `top` is the slide's level 0, and in which each level below is half as wide.

    Any thread may read it. It closes the slide once nothing uses it any more.
    """

    def __init__(self, slide: Slide) -> None:
        self.slide = slide
        self.width = slide.levels[0].width
        self.height = slide.levels[0].height
        self.top = (max(self.width, self.height) - 1).bit_length()
        self._planes: dict[_PlaneChoice, Plane] = {}
        self._planes_lock = threading.Lock()
        self._decoded = mmap.mmap(-1, DECODED_BYTES)  # one bounded cache of stored tiles for all of the planes
        self._coarse_tiles = LRUCache[tuple[int, int, int], np.ndarray](COARSE_TILES)
        self._coarse_lock = threading.RLock()
        weakref.finalize(self, slide.close)

    def descriptor(self) -> str:
        """Return the pyramid's .dzi document."""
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
        width = min(TILE, math.ceil(self.width / scale) - column * TILE)
        height = min(TILE, math.ceil(self.height / scale) - row * TILE)
        return (width, height) if min(width, height) > 0 else None

    def tile(self, level: int, column: int, row: int) -> np.ndarray | None:
        """Return a tile as RGB, or None if the pyramid has no such tile."""
        size = self.tile_size(level, column, row)
        if not size:
            return None
        scale = 2 ** (self.top - level)
        span = TILE * scale
        x = column * span
        y = row * span
        left, top, width, height = self.slide.bounds
        if not (left - span < x < left + width and top - span < y < top + height):
            return self.slide.blank(*size)  # Nothing was scanned there.
        plane = self._plane(_choose_plane(self.slide, scale))
        if plane.reduction < LARGEST_REDUCTION:
            return _read(plane, x, y, size, scale)
        # These cost the most, and every coarser level is made of them, so no two threads may make the same one.
        with self._coarse_lock:
            pixels = self._coarse_tiles.get((level, column, row))
            if pixels is None:
                plane_is_near = scale < 1.9 * plane.downsample
                pixels = _read(plane, x, y, size, scale) if plane_is_near else self._from_finer(level, column, row)
                self._coarse_tiles[level, column, row] = pixels
            return pixels

    def _from_finer(self, level: int, column: int, row: int) -> np.ndarray:
        """Make a tile from the four below it. Where the file has no level nearly this coarse, that bounds memory."""
        strips = []
        for finer_row in (2 * row, 2 * row + 1):
            tiles = [self.tile(level + 1, finer_column, finer_row) for finer_column in (2 * column, 2 * column + 1)]
            present = [tile for tile in tiles if tile is not None]
            if present:
                strips.append(np.hstack(present))
        return shrink(np.vstack(strips), 2)

    def _plane(self, choice: _PlaneChoice) -> Plane:
        with self._planes_lock:
            if choice not in self._planes:
                self._planes[choice] = open_plane(self.slide, *choice)
                self._planes[choice].share_through(self._decoded, os.urandom(16))
            return self._planes[choice]


def read_square(slide: Slide, x: int, y: int, footprint: int, side: int) -> np.ndarray:
    """Return the square of `footprint` level-0 pixels at (x, y) as a picture `side` wide."""
    scale = footprint / side
    return _read(Plane(slide, *_choose_plane(slide, scale)), x, y, (side, side), scale)


def _choose_plane(slide: Slide, scale: float) -> _PlaneChoice:
    """Return the stored level and its reduction that are nearest to a scale, and no coarser."""
    level = coarsest_level(slide, scale)
    halvings = math.floor(math.log2(max(1, 1.01 * scale / slide.levels[level].downsample)))
    return _PlaneChoice(level, min(2**halvings, LARGEST_REDUCTION))


def _read(plane: Plane, x: int, y: int, size: tuple[int, int], scale: float) -> np.ndarray:
    width, height = (max(1, round(side * scale / plane.downsample)) for side in size)
    pixels = _read_around_damage(plane, Region(round(x / plane.downsample), round(y / plane.downsample), width, height))
    return pixels if (width, height) == size else cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def _read_around_damage(plane: Plane, region: Region) -> np.ndarray:
    """Read what can be decoded, and stripe the rest so that nobody takes it for glass."""
    x, y, width, height = region
    try:
        return plane.read(*region)
    except DamagedPixels:
        if max(width, height) <= SMALLEST_DAMAGE:
            stripes = np.add.outer(np.arange(y, y + height), np.arange(x, x + width)) // 8 % 2
            return np.repeat((90 + 90 * stripes).astype(np.uint8)[..., None], 3, axis=2)
    if width >= height:
        halves = [Region(x, y, width // 2, height), Region(x + width // 2, y, width - width // 2, height)]
        return np.hstack([_read_around_damage(plane, half) for half in halves])
    halves = [Region(x, y, width, height // 2), Region(x, y + height // 2, width, height - height // 2)]
    return np.vstack([_read_around_damage(plane, half) for half in halves])
