"""A slide that is drawn from stored tiles: one image, or a file's several scans on one canvas."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError, listing
from wsi_pipeline.stages.slides.formats.scans import check_one_resolution, choose_scans
from wsi_pipeline.stages.slides.formats.stored_image import LARGEST_STORED_TILE, Layer, StoredImage
from wsi_pipeline.stages.slides.geometry import check_size
from wsi_pipeline.stages.slides.slide import Level, Slide

CACHE_BYTES = 128 << 20
GAP = 2048  # level-0 pixels between scans, so that no tile spans two

Point = tuple[int, int]


class Mosaic(Slide):
    def show(self, images: Sequence[StoredImage]) -> list[StoredImage]:
        """Take the scans among a file's images, and return them. If there are several, lay them out in rows."""
        scans, doubtful = choose_scans(images)
        check_one_resolution(scans)
        self.place(scans, corners := _in_rows(scans))
        if len(scans) > 1:
            placed = listing([f"{scan} at {corner}" for scan, corner in zip(scans, corners, strict=True)], 20)
            self.warnings += (f"its {len(scans)} scenes are tiled as one slide, side by side: {placed}",)
        if doubtful:
            self.warnings += (f"passed over as a label, a mask or an overview: {listing(list(map(str, doubtful)))}",)
        return scans

    def place(self, scans: Sequence[StoredImage], corners: Sequence[Point], canvas: Point | None = None) -> None:
        for scan in scans:
            check_size(scan.width, scan.height)
        pyramids = [scan.layers() for scan in scans]
        largest_tile = max(_tile_pixels(layer) for layers in pyramids for layer in layers)
        self._tile = lru_cache(max(1, CACHE_BYTES // (3 * largest_tile)))(Layer.tile)
        self.closing.callback(self._tile.cache_clear)
        left, top = np.min(corners, axis=0).tolist()
        right, bottom = np.add(corners, [(scan.width, scan.height) for scan in scans]).max(axis=0).tolist()
        self.bounds, self.mpp = (left, top, right - left, bottom - top), scans[0].mpp
        width, height = canvas or (right, bottom)
        leading, self.levels = max(pyramids, key=lambda layers: layers[0].grid.width), []
        self._placed: list[list[tuple[Layer, int, int]]] = []
        for own in leading:
            grid = own.grid
            by = (leading[0].grid.width / grid.width + leading[0].grid.height / grid.height) / 2
            layers = [own if each is leading else _reduced(each, by) for each in pyramids]
            if all(layers):  # The canvas has the levels that every scan has.
                alone = len(scans) == 1 and not canvas
                size = (grid.width, grid.height) if alone else (math.ceil(width / by), math.ceil(height / by))
                self.levels.append(Level(*size, by))
                spots = zip(layers, corners, strict=True)
                self._placed.append([(layer, round(x / by), round(y / by)) for layer, (x, y) in spots if layer])

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        pixels = self.blank(width, height)
        for layer, left, top in self._placed[level]:
            layer.paint(pixels, x - left, y - top, self._tile)
        return pixels


def _in_rows(scans: Sequence[StoredImage]) -> list[Point]:
    """Keep the canvas squarish, since the overview's longest side is bounded. The first scan keeps its coordinates."""
    spaces = [(math.ceil(scan.width / GAP + 1) * GAP, math.ceil(scan.height / GAP + 1) * GAP) for scan in scans]
    widest, corners, x, y, next_row = math.sqrt(sum(w * h for w, h in spaces)), [], 0, 0, 0
    for width, height in spaces:
        if x >= widest:
            x, y = 0, next_row
        corners.append((x, y))
        x, next_row = x + width, max(next_row, y + height)
    return corners


def _reduced(layers: Sequence[Layer], by: float) -> Layer | None:
    width = layers[0].grid.width / by
    return next((layer for layer in layers if abs(layer.grid.width - width) <= 2 + width / 500), None)


def _tile_pixels(layer: Layer) -> int:
    grid = layer.grid
    if grid.tile_width * grid.tile_height > LARGEST_STORED_TILE:
        raise SlideError(
            f"it is stored in pieces of {grid.tile_width} × {grid.tile_height} pixels, too large to read in "
            "bounded memory. Save it as a tiled TIFF, for example with `vips tiffsave IN OUT --tile --pyramid`."
        )
    return grid.tile_width * grid.tile_height
