"""A slide that is drawn from stored tiles: one image, or a file's several scans on one canvas."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError, listing
from wsi_pipeline.stages.slides.formats.scans import check_one_resolution, choose_scans
from wsi_pipeline.stages.slides.formats.stored_image import LARGEST_STORED_TILE, Layer, StoredImage
from wsi_pipeline.stages.slides.geometry import check_size
from wsi_pipeline.stages.slides.slide import Level, Region, Slide

CACHE_BYTES = 128 << 20
GAP = 2048  # level-0 pixels between scans, so that no tile spans two


class Point(NamedTuple):
    x: int
    y: int


class _PlacedLayer(NamedTuple):
    """One scan's layer, and its corner in the pixels of the canvas's level."""

    layer: Layer
    corner: Point


class Mosaic(Slide):
    """The base of the readers that decode stored tiles themselves. Each places its file's images when it opens."""

    scans: Sequence[StoredImage]

    def place_images(self, images: Sequence[StoredImage]) -> None:
        """Show the scans among a file's images. If there are several, lay them out in rows."""
        scans, doubtful = choose_scans(images)
        check_one_resolution(scans)
        corners = corners_in_rows(scans)
        self.place_scans(scans, corners)
        if len(scans) > 1:
            placed = ", ".join(f"{scan} at ({x}, {y})" for scan, (x, y) in zip(scans, corners, strict=True))
            self.warnings += (f"its {len(scans)} scenes are tiled as one slide, side by side: {placed}",)
        if doubtful:
            self.warnings += (f"passed over as a label, a mask or an overview: {listing(list(map(str, doubtful)))}",)

    def place_scans(
        self, scans: Sequence[StoredImage], corners: Sequence[Point], far_corner: Point | None = None
    ) -> None:
        """Show scans at given corners. The canvas ends at `far_corner`, or else where they do."""
        for scan in scans:
            check_size(scan.width, scan.height)
        self.scans = scans
        self.mpp = scans[0].mpp
        pyramids = [scan.layers() for scan in scans]
        largest_tile = max(_pixels_a_tile(layer) for layers in pyramids for layer in layers)
        self._cached_tile = lru_cache(max(1, CACHE_BYTES // (3 * largest_tile)))(Layer.tile)
        self.resources.callback(self._cached_tile.cache_clear)

        left, top = np.min(corners, axis=0).tolist()
        right, bottom = np.add(corners, [(scan.width, scan.height) for scan in scans]).max(axis=0).tolist()
        self.bounds = Region(left, top, right - left, bottom - top)
        canvas = far_corner or Point(right, bottom)

        self.levels = []
        self._placed: list[list[_PlacedLayer]] = []
        widest = max(pyramids, key=lambda layers: layers[0].grid.width)
        for layer in widest:
            downsample = (widest[0].grid.width / layer.grid.width + widest[0].grid.height / layer.grid.height) / 2
            placed = []
            for pyramid, corner in zip(pyramids, corners, strict=True):
                matching = layer if pyramid is widest else _layer_at(pyramid, downsample)
                if matching:
                    scaled = Point(round(corner.x / downsample), round(corner.y / downsample))
                    placed.append(_PlacedLayer(matching, scaled))
            if len(placed) < len(scans):  # The canvas has only the levels that every scan has.
                continue
            if len(scans) == 1 and not far_corner:
                self.levels.append(Level(layer.grid.width, layer.grid.height, downsample))
            else:
                self.levels.append(
                    Level(math.ceil(canvas.x / downsample), math.ceil(canvas.y / downsample), downsample)
                )
            self._placed.append(placed)

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        pixels = self.blank(width, height)
        for layer, corner in self._placed[level]:
            layer.paint(pixels, x - corner.x, y - corner.y, self._cached_tile)
        return pixels


def corners_in_rows(scans: Sequence[StoredImage]) -> list[Point]:
    """Lay scans out on a squarish canvas, since an overview's longest side is bounded. The first is at (0, 0)."""
    spaces = [(math.ceil(scan.width / GAP + 1) * GAP, math.ceil(scan.height / GAP + 1) * GAP) for scan in scans]
    row_width = math.sqrt(sum(width * height for width, height in spaces))
    corners = []
    x = y = next_row = 0
    for width, height in spaces:
        if x >= row_width:
            x = 0
            y = next_row
        corners.append(Point(x, y))
        x += width
        next_row = max(next_row, y + height)
    return corners


def _layer_at(layers: Sequence[Layer], downsample: float) -> Layer | None:
    width = layers[0].grid.width / downsample
    return next((layer for layer in layers if abs(layer.grid.width - width) <= 2 + width / 500), None)


def _pixels_a_tile(layer: Layer) -> int:
    grid = layer.grid
    if grid.tile_width * grid.tile_height > LARGEST_STORED_TILE:
        raise SlideError(
            f"it is stored in pieces of {grid.tile_width} × {grid.tile_height} pixels, too large to read in "
            "bounded memory. Save it as a tiled TIFF, for example with `vips tiffsave IN OUT --tile --pyramid`."
        )
    return grid.tile_width * grid.tile_height
