"""The direct read of a TIFF: each stored tile is decoded once, and at a reduced scale where the codec allows."""

import mmap
import threading
from collections.abc import Iterable

import numpy as np
from cachetools import LRUCache

from wsi_pipeline.stages.slides.formats.codecs import shrink
from wsi_pipeline.stages.slides.formats.tiff.file import TiffLayout
from wsi_pipeline.stages.slides.formats.tiff.tiles import TileDecoder, fast_decoders
from wsi_pipeline.stages.slides.reading.plane import Plane
from wsi_pipeline.stages.slides.reading.shared_tiles import LARGEST_TILE_BYTES, SharedTiles
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile
from wsi_pipeline.stages.slides.slide import DECODE_ERRORS, DamagedPixels, Region, Slide

CACHE_BYTES = 160 << 20
CACHE_BYTES_WHEN_SHARING = 4 << 20
PROBES = 6
GREY_LEVELS_APART = 1.0  # on average; decoders differ a little in rounding and in how they upsample chroma


def open_plane(slide: Slide, level: int, reduction: int) -> Plane:
    """Return the direct read if it proves to give the general reader's pixels, else the general reader."""
    return _try_direct(slide, level, reduction) or Plane(slide, level, reduction)


class DirectPlane(Plane):
    """A plane that decodes a TIFF page's stored tiles itself."""

    def __init__(
        self, slide: Slide, level: int, reduction: int, layout: TiffLayout, file: ByteFile, decode: TileDecoder
    ) -> None:
        super().__init__(slide, level, reduction)
        self.method = "direct"
        self._layout = layout.reduced(reduction)
        self._file = file
        self._decode = decode
        self._tile_bytes = self._layout.tile_width * self._layout.tile_height * 3
        self._cache = LRUCache[int, np.ndarray](max(4, CACHE_BYTES // self._tile_bytes))
        self._lock = threading.Lock()
        self._shared: SharedTiles | None = None

    def share_through(self, memory: mmap.mmap, token: bytes) -> None:
        if self._tile_bytes <= LARGEST_TILE_BYTES:
            self._shared = SharedTiles(memory, token, self._tile_bytes)
            self._cache = LRUCache(CACHE_BYTES_WHEN_SHARING // self._tile_bytes)

    def prefetch(self, regions: Iterable[Region]) -> None:
        indices = (overlap.tile for region in regions for overlap in self._layout.overlaps(*region))
        self._file.prefetch(self._layout.span(index) for index in indices if index not in self._cache)

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        self.prefetch([Region(x, y, width, height)])
        is_inside = min(x, y) >= 0 and x + width <= self._layout.width and y + height <= self._layout.height
        pixels = np.empty((height, width, 3), np.uint8) if is_inside else self.slide.blank(width, height)
        for index, in_region, in_tile in self._layout.overlaps(x, y, width, height):
            tile = self._recall(index)
            if tile is None:
                tile = self.stored_tile(index)
                if tile[in_tile].shape != tile.shape:  # Only a tile that sticks out of this region is wanted again.
                    self._remember(index, tile)
            pixels[in_region] = tile[in_tile]
        return pixels

    def stored_tile(self, index: int) -> np.ndarray:
        """Decode one stored tile at the plane's scale."""
        layout = self._layout
        region = layout.region(index)
        if not layout.sizes[index]:
            # Nothing is stored here. The general reader knows whether that means glass or another level.
            return super().read(*region)
        data = layout.read(self._file, index)
        try:
            tile = self._decode(data, index, self.reduction)
        except DECODE_ERRORS as error:
            raise DamagedPixels(str(error)) from error
        height, width = tile.shape[:2]
        if not (region.height <= height <= layout.tile_height and region.width <= width <= layout.tile_width):
            raise DamagedPixels("a stored tile has the wrong size")
        return tile

    def _recall(self, index: int) -> np.ndarray | None:
        with self._lock:
            tile = self._cache.get(index)
        if tile is None and self._shared:
            return self._shared.get(index)
        return tile

    def _remember(self, index: int, tile: np.ndarray) -> None:
        if self._shared:
            self._shared.put(index, tile)
        with self._lock:
            self._cache[index] = tile


def _try_direct(slide: Slide, level: int, reduction: int) -> DirectPlane | None:
    stored = slide.stored_page(level)
    if not stored:
        return None
    page, file = stored
    if page.dtype != np.uint8 or page.axes != "YXS" or page.samplesperpixel != 3:
        return None
    layout = TiffLayout.of(page)
    if layout.tile_height % reduction or (layout.tile_width % reduction and layout.columns > 1):
        return None
    decoders = fast_decoders(page, file)
    # The largest tiles hold the most detail and colour, so a wrong decoding shows most there.
    for index in np.argsort(layout.sizes, kind="stable")[::-1][:PROBES].tolist():
        try:
            expected = slide.read(level, *layout.region(index))
        except DamagedPixels:
            continue
        for decode in decoders:
            full = DirectPlane(slide, level, 1, layout, file, decode)
            reduced = DirectPlane(slide, level, reduction, layout, file, decode)
            if _agrees(full, index, expected) and (reduction == 1 or _agrees(reduced, index, expected)):
                return reduced
    return None


def _agrees(plane: DirectPlane, index: int, full_size: np.ndarray) -> bool:
    """Tell whether a plane decodes a stored tile to the general reader's pixels."""
    expected = shrink(full_size, plane.reduction)
    try:
        found = plane.stored_tile(index)[: expected.shape[0], : expected.shape[1]]
    except DamagedPixels:
        return False
    if found.shape != expected.shape:
        return False
    difference = found.astype(np.int16) - expected
    if plane.reduction == 1:
        return bool(np.abs(difference).mean() <= GREY_LEVELS_APART)
    # Codecs reduce with their own filters, so only the colour can be compared.
    return bool(np.abs(difference.mean((0, 1))).max() <= GREY_LEVELS_APART * plane.reduction)
