"""Decoding one stored tile of JPEG or JPEG 2000, at full or reduced scale, in its true colours.

Both codecs store three components, which are either RGB or YCbCr. Converters often copy tiles under a header that
names the other, and a reader that trusts it shows pink glass and green tissue. So the tiles themselves decide.
"""

import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

import cv2
import imagecodecs
import numpy as np
import simplejpeg
from PIL import Jpeg2KImagePlugin

from wsi_pipeline.stages.slides.slide import DECODE_ERRORS

Decoder = Callable[[bytes, int], np.ndarray]
"""Takes a tile's bytes and a reduction, which is a power of two, and returns RGB."""

JFIF_MARKER = 0xE0
ADOBE_MARKER = 0xEE
FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
SCAN_MARKER = 0xDA
ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"  # One more byte follows: 1 for YCbCr, 0 for RGB.
HARMLESS_WARNING = re.compile("extraneous bytes|Invalid SOS|unknown JFIF")

JPEG_2000_START = b"\xff\x4f\xff\x51"
SIZE_MARKER = 0x51
CODING_STYLE_MARKER = 0x52
TILE_MARKER = 0x90

YCBCR_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])


def shrink(pixels: np.ndarray, factor: int) -> np.ndarray:
    """Average blocks of `factor` × `factor` pixels."""
    if factor == 1:
        return pixels
    height, width = pixels.shape[:2]
    if height % factor or width % factor:
        pixels = cv2.copyMakeBorder(pixels, 0, -height % factor, 0, -width % factor, cv2.BORDER_REPLICATE)
    return cv2.resize(pixels, (math.ceil(width / factor), math.ceil(height / factor)), interpolation=cv2.INTER_AREA)


def jpeg_decoder(samples: list[bytes], declared_ycbcr: bool, tables: bytes = b"") -> Decoder:
    """Return the decoder for one image's JPEG tiles.

    Args:
        samples: a few of the tiles.
        declared_ycbcr: whether the file's header says that they hold YCbCr.
        tables: the quantisation and Huffman tables that they share, as TIFF stores them.
    """
    ycbcr = jpeg_holds_ycbcr(samples, declared_ycbcr, tables)
    # libjpeg paints corrupt data grey and only warns. So a warning is damage, unless the writer causes it in each tile.
    strict = not samples or not all(_warns_harmlessly(tile, tables) for tile in samples)
    return lambda tile, reduction: _decode_jpeg(tile, tables, ycbcr, reduction, strict)


def jpeg_holds_ycbcr(samples: Iterable[bytes], declared_ycbcr: bool, tables: bytes = b"") -> bool:
    """Tell whether JPEG tiles hold YCbCr: by their subsampling, their values, their markers, or else the header."""
    marked = None
    seen = None
    for tile in samples:
        segments = dict(_segments(tables)) | dict(_segments(tile, SCAN_MARKER))
        frame = next((segments[marker] for marker in FRAME_MARKERS if marker in segments), b"")
        if JFIF_MARKER in segments:
            marked = True
        elif ADOBE_MARKER in segments:
            marked = segments[ADOBE_MARKER][-1] != 0
        elif frame[10:19:3] == b"RGB":  # the components' names
            marked = False
        sampling_factors = set(frame[11:19:3])
        if len(sampling_factors) > 1 and marked is not False:  # Only chroma is subsampled.
            return True
        with suppress(*DECODE_ERRORS):
            components = _decode_jpeg(tile, tables, ycbcr=False, reduction=4)
            if _cannot_be_ycbcr(components):
                return False
            seen = seen or _looks_like_ycbcr(components)
    return seen or (declared_ycbcr if marked is None else marked)


def jpeg_2000_decoder(samples: list[bytes], declared_ycbcr: bool) -> Decoder:
    """Return the decoder for one image's JPEG 2000 tiles. The arguments are those of `jpeg_decoder`."""
    # imagecodecs converts subsampled YCbCr by itself.
    convert = jpeg_2000_holds_ycbcr(samples, declared_ycbcr) and not any(map(_is_subsampled, samples))

    def decode(tile: bytes, reduction: int) -> np.ndarray:
        pixels = imagecodecs.jpeg2k_decode(tile)
        return shrink(ycbcr_to_rgb(pixels) if convert else pixels, reduction)

    return decode


def jpeg_2000_holds_ycbcr(samples: Iterable[bytes], declared_ycbcr: bool) -> bool:
    """Tell whether JPEG 2000 tiles hold YCbCr that the codec's own colour transform does not turn into RGB."""
    seen = False
    for tile in samples:
        if not tile.startswith(JPEG_2000_START):
            if JPEG_2000_START in tile:  # A JP2 file around it states its colours, and decoders follow that.
                return False
            continue
        has_colour_transform = dict(_segments(tile, TILE_MARKER)).get(CODING_STYLE_MARKER, b"")[8:9] == b"\x01"
        if has_colour_transform:
            return False
        if _is_subsampled(tile):
            return True
        with suppress(*DECODE_ERRORS):
            components = imagecodecs.jpeg2k_decode(tile)
            if _cannot_be_ycbcr(components):
                return False
            seen = seen or _looks_like_ycbcr(components)
    return seen or declared_ycbcr


def decode_jpeg_2000_reduced(tile: bytes, reduction: int) -> np.ndarray:
    """Decode only the coarser wavelet levels, through Pillow. Some of its releases leave YCbCr as it is."""
    image = Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(tile))
    image.reduce = reduction.bit_length() - 1
    image.load()
    return np.asarray(image)


def has_reversible_wavelet(jpeg_2000: bytes) -> bool:
    """Tell whether a tile uses the 5/3 wavelet of lossless coding, and not the 9/7."""
    codestream = jpeg_2000[max(0, jpeg_2000.find(JPEG_2000_START)) :]
    return dict(_segments(codestream, TILE_MARKER)).get(CODING_STYLE_MARKER, b"")[13:14] == b"\x01"


def ycbcr_to_rgb(pixels: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)


def _cannot_be_ycbcr(components: np.ndarray) -> bool:
    """YCbCr that came from RGB goes back into RGB's range. Glass in RGB, taken for YCbCr, lands far outside it."""
    converted = (components[::2, ::2].reshape(-1, 3) - (0, 128, 128)) @ YCBCR_TO_RGB.T
    out_of_range = ((converted < -32) | (converted > 255 + 32)).any(axis=1)
    return bool(out_of_range.mean() > 0.1)


def _looks_like_ycbcr(components: np.ndarray) -> bool:
    """Tell whether a tile's unconverted components show glass or stain as they do in YCbCr."""
    values = components[::2, ::2].reshape(-1, 3).astype(np.float32)
    is_glass = (values[:, 0] > 200) & (np.abs(values[:, 1:] - 128).max(axis=1) < 8)  # As RGB, this is salmon pink.
    # Stain darkens red, green and blue together, but moves chroma far less than brightness.
    spread = values.std(axis=0)
    has_flat_chroma = spread[0] > 8 and spread[1:].max() < 0.4 * spread[0]
    return bool(is_glass.mean() > 0.5 or has_flat_chroma)


def _decode_jpeg(tile: bytes, tables: bytes, ycbcr: bool, reduction: int, strict: bool = True) -> np.ndarray:
    """Decode a tile whose own colour markers are replaced by one that says `ycbcr`."""
    parts = [tile[:2], _shared_header(tables, ycbcr)]
    position = 2
    for marker, segment in _segments(tile, SCAN_MARKER):
        position += len(segment)
        if marker not in (JFIF_MARKER, ADOBE_MARKER):
            parts.append(segment)
    stream = b"".join([*parts, tile[position:]])
    height, width = simplejpeg.decode_jpeg_header(stream, strict=strict)[:2]
    return simplejpeg.decode_jpeg(
        stream, min_height=math.ceil(height / reduction), min_width=math.ceil(width / reduction), strict=strict
    )


@lru_cache(8)
def _shared_header(tables: bytes, ycbcr: bool) -> bytes:
    kept = [segment for marker, segment in _segments(tables) if marker not in (JFIF_MARKER, ADOBE_MARKER)]
    return b"".join([ADOBE_SEGMENT, bytes([ycbcr]), *kept])


def _warns_harmlessly(tile: bytes, tables: bytes) -> bool:
    try:
        _decode_jpeg(tile, tables, ycbcr=True, reduction=8)
    except ValueError as error:
        return bool(HARMLESS_WARNING.search(str(error)))
    return False


def _is_subsampled(jpeg_2000: bytes) -> bool:
    size = dict(_segments(jpeg_2000, TILE_MARKER)).get(SIZE_MARKER, b"")
    return size[44:46] > b"\x01\x01"  # the second component's steps, across and down


def _segments(stream: bytes, last: int | None = None) -> Iterator[tuple[int, bytes]]:
    """Yield the marker and the whole of each header segment of a JPEG or JPEG 2000 stream, up to the marker `last`."""
    position = 2
    while position + 4 <= len(stream) and stream[position] == 0xFF and stream[position + 1] not in (last, 0xFF):
        end = position + 2 + int.from_bytes(stream[position + 2 : position + 4])
        yield stream[position + 1], stream[position:end]
        position = end
