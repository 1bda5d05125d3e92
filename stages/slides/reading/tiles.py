"""Reading the square tiles of one footprint, no larger than they need to be, in stored or calibrated colours."""

import io
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from PIL import Image, ImageCms

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.codecs import has_reversible_wavelet
from wsi_pipeline.stages.slides.formats.tiff.file import TiffLayout
from wsi_pipeline.stages.slides.formats.tiff.tiles import JPEG_2000
from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.reading.plane import LARGEST_REDUCTION, Plane, coarsest_level
from wsi_pipeline.stages.slides.reading.reduced_decode import Filter, ReducedDecode
from wsi_pipeline.stages.slides.slide import Region, Slide

ENCODER_SIDE = 224
# The decoded pixels that a matched resize needs for each of the encoder's.
LEAST_HEADROOM = 8 / 7
AMPLE_HEADROOM = 1.5

ReadMode = Literal["exact", "fast"]
Colour = Literal["icc"] | None


class TileReader:
    """Reads a slide's tiles of one footprint from a plane. They come `side` pixels wide.

    Args:
        plane: the level and reduction to read.
        footprint: a tile's side in pixels of level 0.
        colour: "icc" converts the tiles to sRGB with the slide's profile.
    """

    def __init__(self, plane: Plane, footprint: int, colour: Colour = None) -> None:
        self.plane = plane
        self.side = round(footprint / plane.downsample)
        self.warnings: list[str] = []
        self._to_srgb = None
        if colour == "icc":
            profile = plane.slide.icc_profile()
            if profile:
                self._to_srgb = _srgb_transform(profile)
            else:
                self.warnings.append("it has no colour profile for --colour icc, so its colours are taken as sRGB")

    def prefetch(self, corners: Iterable[Sequence[int]]) -> None:
        """Give notice of reads, so that a remote slide can fetch them together."""
        self.plane.prefetch(self._region(x, y) for x, y in corners)

    def read(self, x: int, y: int) -> np.ndarray:
        """Return RGB [side, side, 3] of the tile whose corner is (x, y) in level 0, or raise DamagedPixels."""
        pixels = self.plane.read(*self._region(x, y))
        return np.asarray(self._to_srgb.apply(Image.fromarray(pixels))) if self._to_srgb else pixels

    def _region(self, x: int, y: int) -> Region:
        return Region(round(x / self.plane.downsample), round(y / self.plane.downsample), self.side, self.side)


def open_tiles(slide: Slide, footprint: int, tile_size: int, read: ReadMode, colour: Colour = None) -> TileReader:
    """Choose the level and the reduction for tiles of `footprint` level-0 pixels, and return their reader.

    Exact reading keeps twice the encoder's input, and trusts a scanner's own level only at twice that again,
    because its compression shows in the features. Fast reading takes whatever still fills the input.
    """
    if read == "exact":
        least_side = max(tile_size, 2 * ENCODER_SIDE)
        level = _exact_level(slide, footprint, tile_size)
    else:
        least_side = max(tile_size // 2, ENCODER_SIDE)
        level = coarsest_level(slide, footprint / least_side)
    span = round(footprint / slide.levels[level].downsample)
    reduction = 1
    while reduction < LARGEST_REDUCTION and span % (2 * reduction) == 0 and span >= 2 * reduction * least_side:
        reduction *= 2
    return TileReader(open_plane(slide, level, reduction), footprint, colour)


def open_reduced_tiles(
    slide: Slide, footprint: int, tile_size: int, colour: Colour, encoder_side: int
) -> tuple[TileReader, ReducedDecode] | None:
    """Return an exact reader whose tiles are little larger than `encoder_side`, and how it decodes them.

    They are exact only after a resize that is matched to that. Return None unless the codec is JPEG 2000.
    """
    level = _exact_level(slide, footprint, tile_size)
    stored = slide.stored_page(level)
    if not stored or stored.page.compression not in JPEG_2000:
        return None
    layout = TiffLayout.of(stored.page)
    samples = layout.sample_indices()
    if not samples:
        return None
    codec_filter: Filter = "5/3" if has_reversible_wavelet(stored.file.read(*layout.span(samples[0]))) else "9/7"
    level_downsample = slide.levels[level].downsample
    span = round(footprint / level_downsample)
    for reduction in (8, 4, 2):
        # The wavelet of lossless JPEG 2000 aliases more.
        headroom = AMPLE_HEADROOM if codec_filter == "5/3" else LEAST_HEADROOM
        if span < reduction * round(encoder_side * headroom) or layout.tile_width % reduction:
            continue
        tiles = TileReader(open_plane(slide, level, reduction), footprint, colour)
        if tiles.plane.method == "direct":
            stored_size = (layout.tile_width, layout.tile_height)
            return tiles, ReducedDecode(codec_filter, reduction, stored_size, level_downsample, span, tiles.side)
    return None


def _exact_level(slide: Slide, footprint: int, tile_size: int) -> int:
    return coarsest_level(slide, footprint / (2 * max(tile_size, 2 * ENCODER_SIDE)))


def _srgb_transform(profile: bytes) -> ImageCms.ImageCmsTransform:
    try:
        scanner = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(scanner))
        return ImageCms.buildTransform(scanner, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent)
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        raise SlideError(f"its colour profile cannot be used ({error}). Run it without --colour icc.") from error
