"""OME-TIFF and generic TIFF through tiffslide."""

import math
import warnings
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile
import tiffslide

from wsi_pipeline.stages.errors import SlideError
from wsi_pipeline.stages.slides.geometry import check_size
from wsi_pipeline.stages.slides.retrying import patiently
from wsi_pipeline.stages.slides.slide import DamagedPixels, Slide
from wsi_pipeline.stages.slides.tiff_layout import TiffLayout, find_page

MICRONS = {"µm": 1.0, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
LARGEST_STORED_TILE = 2**27  # pixels; a stored tile or strip is decoded whole


class TiffReader(Slide):
    reader = "tiffslide"

    def __init__(self, path: Path) -> None:
        self._handle = tiffslide.TiffSlide(path)
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                self._inspect(path, self._handle.ts_tifffile)
        except BaseException:
            self.close()
            raise

    def _inspect(self, path: Path, tiff: tifffile.TiffFile) -> None:
        if not tiff.series:
            raise ValueError("the TIFF holds no image")
        _check_brightfield(tiff.series[self._handle.properties["tiffslide.series-index"]])
        super().__init__(path, self._handle)
        self.is_plain_tiff = not (tiff.is_ndpi or tiff.is_scn or tiff.is_bif)
        if tiff.ome_metadata:
            self.mpp = _ome_resolution(tiff.ome_metadata) or self.mpp
        pages = [find_page(tiff, level) if self.is_plain_tiff else None for level in self.levels]
        self._layouts = [page and TiffLayout.of(page) for page in pages]

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        plane, pixels = self.levels[level], self.blank(width, height)
        left, top = max(x, 0), max(y, 0)
        right, bottom = min(x + width, plane.width), min(y + height, plane.height)
        if left >= right or top >= bottom:
            return pixels
        # tiffslide divides by the downsample and truncates, so rounding up lands on the wanted pixel.
        corner = (
            math.ceil(left * plane.downsample + 1e-6 * (level > 0)),
            math.ceil(top * plane.downsample + 1e-6 * (level > 0)),
        )
        size = (right - left, bottom - top)
        try:
            inside = patiently(lambda: self._handle.read_region(corner, level, size, as_array=True), self._reopen)
        except (RuntimeError, ValueError) as error:
            raise DamagedPixels(str(error)) from error
        if inside.shape[2] == 4:
            alpha = inside[..., 3:] / np.float32(255)
            inside = np.rint(inside[..., :3] * alpha + np.array(self.background, np.float32) * (1 - alpha))
        pixels[top - y : bottom - y, left - x : right - x] = inside
        # tiffslide gives black where the scanner stored nothing.
        if layout := self._layouts[level]:
            for index, target, _ in layout.overlaps(x, y, width, height):
                if not layout.sizes[index]:
                    pixels[target] = self.background
        return pixels

    def close(self) -> None:
        self._handle.close()

    def _reopen(self) -> None:
        self._handle = tiffslide.TiffSlide(self.path)  # Other threads may still be using the old one.


def _check_brightfield(series: tifffile.TiffPageSeries) -> None:
    page = series.keyframe
    check_size(page.imagewidth, page.imagelength)
    sizes = dict(zip(series.axes, series.shape, strict=True))
    samples, channels = sizes.pop("S", 1), sizes.pop("C", 1)
    if series.dtype != np.uint8 or (samples, channels) not in ((3, 1), (4, 1), (1, 3)):
        raise SlideError(
            f"it holds {samples * channels} channel(s) of {series.dtype}, like a fluorescence or greyscale image. "
            "Only 8-bit RGB brightfield slides are supported."
        )
    if page.photometric == tifffile.PHOTOMETRIC.SEPARATED:
        raise SlideError("it is stored as CMYK. Export it as 8-bit RGB.")
    if set(sizes) != {"X", "Y"}:
        raise SlideError(f"it is a stack of images (axes {series.axes}). Export the one plane that you want.")
    layout = TiffLayout.of(page)
    if layout.tile_width * layout.tile_height > LARGEST_STORED_TILE:
        raise SlideError(
            f"it is stored in pieces of {layout.tile_width} × {layout.tile_height} pixels, too large to read in "
            "bounded memory. Save it as a tiled TIFF, for example with `vips tiffsave IN OUT --tile --pyramid`."
        )


def _ome_resolution(xml: str) -> tuple[float, float] | None:
    pixels = ElementTree.fromstring(xml).find(".//{*}Pixels")
    if pixels is None or "PhysicalSizeX" not in pixels.attrib:
        return None
    x, y = (
        float(pixels.get(f"PhysicalSize{axis}", 0)) * MICRONS.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "XY"
    )
    return (x, y or x) if x > 0 else None
