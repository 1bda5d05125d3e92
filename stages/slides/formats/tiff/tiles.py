"""Decoding the stored tiles of TIFF pages into RGB."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats import codecs
from wsi_pipeline.stages.slides.formats.stored_image import Layer
from wsi_pipeline.stages.slides.formats.tiff.file import Page, TiffLayout
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile
from wsi_pipeline.stages.slides.slide import DECODE_ERRORS, DamagedPixels, not_brightfield

APERIO_YCBCR = 33003
JPEG_2000 = (APERIO_YCBCR, 33004, 33005, 34712)
CODECS_WITH_YCBCR = (6, 7, 33007, 34892, *JPEG_2000)  # the kinds of JPEG, whose decoders give RGB
RGB_ORDER = (0, 1, 2)

TileDecoder = Callable[[bytes, int, int], np.ndarray]
"""Takes a stored tile's bytes, its index and a reduction, and returns [height, width, samples]."""


class _Plane(NamedTuple):
    """The stored tiles of all colours, or of one. They start at the index `first` of their page."""

    layout: TiffLayout
    first: int
    decoder: Callable[[], TileDecoder]


def tiff_layer(pages: Sequence[Page], file: ByteFile, order: Sequence[int] = RGB_ORDER) -> Layer:
    """Join the pages of one pyramid level, and each page's planes, into RGB tiles.

    Args:
        pages: one page with all colours, or a page for each.
        file: the file that holds them.
        order: the stored channels that are red, green and blue.
    """
    key: Any = pages[0].keyframe
    _check_rgb(key, len(pages))
    planes = [plane for page in pages for plane in _planes(page, file)]

    def channels(index: int) -> np.ndarray | None:
        if not all(plane.layout.sizes[plane.first + index] for plane in planes):
            return None
        parts = [decoder()(layout.read(file, first + index), first + index, 1) for layout, first, decoder in planes]
        return np.concatenate(parts, axis=2) if len(parts) > 1 else parts[0]

    @cache
    def has_alpha() -> bool:
        """Some writers tag a fourth sample as alpha and leave it at zero, which would hide the whole picture."""
        if not key.extrasamples or key.extrasamples[0] == EXTRASAMPLE.UNSPECIFIED:
            return False
        tiles = []
        for index in planes[0].layout.sample_indices():
            with suppress(DamagedPixels, *DECODE_ERRORS):
                tiles.append(channels(index))
        stored = [tile for tile in tiles if tile is not None]
        return any(tile[..., 3].any() for tile in stored) or not any(tile[..., :3].any() for tile in stored)

    def decode(index: int) -> np.ndarray | None:
        tile = channels(index)
        if tile is None:
            return None
        if tile.shape[2] == 4 and has_alpha():
            tile = _on_white(tile, premultiplied=key.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA)
        return tile[..., :3] if tuple(order) == RGB_ORDER else tile[..., list(order)]

    def prefetch(indices: list[int]) -> None:
        file.prefetch(plane.layout.span(plane.first + index) for index in indices for plane in planes)

    return Layer(planes[0].layout, decode, prefetch)


def tile_decoder(page: Page, file: ByteFile) -> TileDecoder:
    """Return the decoder of a page's stored tiles. It raises for one that is cut off, and never pads it."""
    key: Any = page.keyframe
    if key.compression not in TIFF.IMAGE_COMPRESSIONS:
        return _byte_decoder(key)
    if not _is_plain_colour(key):
        return lambda data, index, reduction: codecs.shrink(
            key.decode(data, index, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0][0], reduction
        )
    samples = list(_samples(page, file))
    if key.compression == COMPRESSION.JPEG:
        decode = codecs.jpeg_decoder(samples, _declares_ycbcr(key), page.jpegtables or b"")
    else:
        decode = codecs.jpeg_2000_decoder(samples, _declares_ycbcr(key))
    return lambda data, index, reduction: decode(data, reduction)


def fast_decoders(page: tifffile.TiffPage, file: ByteFile) -> list[TileDecoder]:
    """Return the decoders that may give a page's tiles fastest at a reduced scale. The caller tries them in turn."""
    if page.compression not in JPEG_2000:
        return [tile_decoder(page, file)]
    return [
        lambda data, index, reduction: codecs.decode_jpeg_2000_reduced(data, reduction),
        lambda data, index, reduction: codecs.ycbcr_to_rgb(codecs.decode_jpeg_2000_reduced(data, reduction)),
    ]


def has_mislabelled_colours(page: tifffile.TiffPage, file: ByteFile) -> bool:
    """Tell whether a page's tags say RGB while its tiles hold YCbCr, or the other way round."""
    if not _is_plain_colour(page):
        return False
    declared = _declares_ycbcr(page)
    if page.compression == COMPRESSION.JPEG:
        return codecs.jpeg_holds_ycbcr(_samples(page, file), declared, page.jpegtables or b"") != declared
    return codecs.jpeg_2000_holds_ycbcr(_samples(page, file), declared) != declared


def _planes(page: Page, file: ByteFile) -> list[_Plane]:
    key: Any = page.keyframe
    layout = TiffLayout.of(page)
    decoder = cache(lambda: tile_decoder(page, file))  # Choosing it reads tiles, and most levels are never used.
    return [_Plane(layout, number * layout.count, decoder) for number in range(key.shaped[0])]


def _check_rgb(key: tifffile.TiffPage, pages: int) -> None:
    if key.photometric == PHOTOMETRIC.SEPARATED:
        raise SlideError("it is stored as CMYK. Export it as 8-bit RGB.")
    channels = key.samplesperpixel * pages
    is_rgba = key.samplesperpixel == channels == 4 and key.photometric != PHOTOMETRIC.MINISBLACK
    if key.dtype != np.uint8 or key.bitspersample != 8 or not (channels == 3 or is_rgba):
        raise not_brightfield(channels, key.dtype)
    converts = key.compression in CODECS_WITH_YCBCR and key.planarconfig == PLANARCONFIG.CONTIG
    is_rgb = key.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    if not is_rgb and not (key.photometric == PHOTOMETRIC.YCBCR and converts):
        raise SlideError(
            f"it is stored as {getattr(key.photometric, 'name', key.photometric)}. Export it as 8-bit RGB."
        )
    if key.compression != COMPRESSION.NONE and key.compression not in TIFF.DECOMPRESSORS:
        raise SlideError(f"no reader supports its compression ({key.compression!r}). Export it with JPEG or LZW.")


def _is_plain_colour(key: tifffile.TiffPage) -> bool:
    """Tell whether each stored tile is a JPEG or JPEG 2000 picture in three colours. NDPI's share one header."""
    is_known = key.compression in JPEG_2000 or (key.compression == COMPRESSION.JPEG and not key.is_ndpi)
    return is_known and key.samplesperpixel == 3 and key.planarconfig == PLANARCONFIG.CONTIG


def _declares_ycbcr(key: tifffile.TiffPage) -> bool:
    if key.compression in JPEG_2000:
        return key.compression == APERIO_YCBCR
    return key.photometric == PHOTOMETRIC.YCBCR


def _samples(page: Page, file: ByteFile) -> Iterator[bytes]:
    layout = TiffLayout.of(page)
    return (file.read(*layout.span(index)) for index in layout.sample_indices())


def _byte_decoder(key: Any) -> TileDecoder:
    """Return the decoder for LZW, Deflate and the like, in which only its length shows that a tile is cut off."""
    layout = TiffLayout.of(key)
    samples = key.shaped[-1]
    whole = (layout.tile_height, layout.tile_width, samples)
    decompress = TIFF.DECOMPRESSORS[key.compression]
    unpredict = TIFF.UNPREDICTORS[key.predictor]

    def decode(data: bytes, index: int, reduction: int) -> np.ndarray:
        if key.fillorder == tifffile.FILLORDER.LSB2MSB:
            data = np.packbits(np.unpackbits(np.frombuffer(data, np.uint8)), bitorder="little").tobytes()
        values = np.frombuffer(decompress(data, out=int(np.prod(whole))), np.uint8)
        region = layout.region(index % layout.count)
        if len(values) == region.height * region.width * samples:  # Some writers crop the tiles at the edges.
            tile = values.reshape(region.height, region.width, samples)
        else:
            rows = min(len(values) // (layout.tile_width * samples), layout.tile_height)
            if rows < region.height:
                raise DamagedPixels("a stored tile is cut off")
            tile = values[: rows * layout.tile_width * samples].reshape(rows, layout.tile_width, samples)
        return codecs.shrink(unpredict(tile, axis=-2), reduction)

    return decode


def _on_white(tile: np.ndarray, premultiplied: bool) -> np.ndarray:
    alpha = tile[..., 3:] / np.float32(255)
    colour = tile[..., :3] if premultiplied else tile[..., :3] * alpha
    return np.rint(colour + np.float32(255) * (1 - alpha)).clip(max=255).astype(np.uint8)
