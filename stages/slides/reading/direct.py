"""The direct read: each stored tile decoded once, and at reduced scale where the codec allows."""

import mmap
import threading
from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

from wsi_pipeline.stages.slides.formats.codecs import Decoder, decoders, shrink
from wsi_pipeline.stages.slides.formats.tiff_layout import TiffLayout
from wsi_pipeline.stages.slides.reading.plane import Plane, Region
from wsi_pipeline.stages.slides.reading.shared_tiles import LARGEST_TILE_BYTES, SharedTiles
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile
from wsi_pipeline.stages.slides.slide import DECODE_ERRORS, DamagedPixels, Slide

CACHE_BYTES, CACHE_BYTES_WHEN_SHARING = 160 << 20, 4 << 20
PROBES = 6
GREY_LEVELS_APART = 1.0  # mean; decoders differ a little in rounding and in how they upsample chroma


def open_plane(slide: Slide, level: int, reduction: int) -> Plane:
    """Return the direct read if it proves to give the general reader's pixels, else the general reader."""
    return _try_direct(slide, level, reduction) or Plane(slide, level, reduction)


class DirectPlane(Plane):
    @property
    def method(self) -> str:
        return "direct"

    def __init__(
        self, slide: Slide, level: int, reduction: int, layout: TiffLayout, file: ByteFile, decode: Decoder
    ) -> None:
        super().__init__(slide, level, reduction)
        self._layout, self._file, self._decode = layout.reduced(reduction), file, decode
        self._cache: OrderedDict[int, np.ndarray] = OrderedDict()
        self._tile_bytes = self._layout.tile_width * self._layout.tile_height * 3
        self._capacity = max(4, CACHE_BYTES // self._tile_bytes)
        self._lock = threading.Lock()
        self._shared: SharedTiles | None = None

    def share_through(self, memory: mmap.mmap, token: bytes) -> None:
        if self._tile_bytes <= LARGEST_TILE_BYTES:
            self._shared = SharedTiles(memory, token, self._tile_bytes)
            self._capacity = CACHE_BYTES_WHEN_SHARING // self._tile_bytes

    def expect(self, regions: Iterable[Region]) -> None:
        layout = self._layout
        indices = (index for region in regions for index, _, _ in layout.overlaps(*region) if index not in self._cache)
        self._file.expect((layout.offsets[index], layout.sizes[index]) for index in indices)

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        self.expect([(x, y, width, height)])
        layout = self._layout
        inside = min(x, y) >= 0 and x + width <= layout.width and y + height <= layout.height
        pixels = np.empty((height, width, 3), np.uint8) if inside else self.slide.blank(width, height)
        for index, target, source in layout.overlaps(x, y, width, height):
            tile = self._cache.get(index)
            if tile is None and self._shared:
                tile = self._shared.get(index)
            if tile is None:
                tile = self.stored_tile(index)
                # Only a tile that sticks out of this region is wanted again.
                if tile[source].shape != tile.shape:
                    self._remember(index, tile)
            pixels[target] = tile[source]
        return pixels

    def stored_tile(self, index: int) -> np.ndarray:
        layout = self._layout
        x, y = layout.corner(index)
        width, height = min(layout.tile_width, layout.width - x), min(layout.tile_height, layout.height - y)
        if not layout.sizes[index]:
            # Nothing is stored here. The general reader knows whether that means glass or another level.
            return super().read(x, y, width, height)
        data = self._file.read(layout.offsets[index], layout.sizes[index])
        if len(data) < layout.sizes[index]:
            raise DamagedPixels("the file is cut short")
        try:
            tile = self._decode(data, index, self.reduction)
        except DECODE_ERRORS as error:
            raise DamagedPixels(str(error)) from error
        if not (height <= len(tile) <= layout.tile_height and width <= tile.shape[1] <= layout.tile_width):
            raise DamagedPixels("a stored tile has the wrong size")
        return tile

    def _remember(self, index: int, tile: np.ndarray) -> None:
        if self._shared:
            self._shared.put(index, tile)
        with self._lock:
            self._cache[index] = tile
            if len(self._cache) > self._capacity:
                self._cache.popitem(last=False)


def _try_direct(slide: Slide, level: int, reduction: int) -> DirectPlane | None:
    if not (stored := slide.stored_page(level)):
        return None
    page, file = stored
    if page.dtype != np.uint8 or page.axes != "YXS" or page.samplesperpixel != 3:
        return None
    layout, candidates = TiffLayout.of(page), decoders(page)
    if layout.tile_height % reduction or (layout.tile_width % reduction and layout.columns > 1):
        return None
    # The largest tiles hold the most detail and colour, so a wrong decoding shows most there.
    for index in np.argsort(layout.sizes, kind="stable")[::-1][:PROBES].tolist():
        x, y = layout.corner(index)
        try:
            expected = slide.read(
                level, x, y, min(layout.tile_width, layout.width - x), min(layout.tile_height, layout.height - y)
            )
        except DamagedPixels:
            continue
        for decode in candidates:
            full, plane = (DirectPlane(slide, level, by, layout, file, decode) for by in (1, reduction))
            if _agrees(full, index, expected) and _agrees(plane, index, expected):
                return plane
    return None


def _agrees(plane: DirectPlane, index: int, expected: np.ndarray) -> bool:
    expected = shrink(expected, plane.reduction)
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
