"""Decoders for one stored TIFF tile, at full or reduced scale."""

import io
from collections.abc import Callable

import cv2
import numpy as np
import simplejpeg
import tifffile
from PIL import Jpeg2KImagePlugin

Decoder = Callable[[bytes, int, int], np.ndarray]
"""Takes the tile's bytes, its index and the reduction; returns RGB."""

JPEG, APERIO_YCBCR_J2K = 7, 33003
JPEG_2000 = (APERIO_YCBCR_J2K, 33004, 33005, 34712)
# A JPEG is YCbCr unless this Adobe segment says that it is RGB. Aperio leaves it out.
ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


def decoders(page: tifffile.TiffPage) -> list[Decoder]:
    """Return the ways in which the page's tiles may be coded, likeliest first. Tags alone do not settle it."""
    if page.compression == JPEG:
        tables = (page.jpegtables or b"")[2:-2]
        headers = [tables + ADOBE_RGB, tables] if page.photometric == tifffile.PHOTOMETRIC.RGB else [tables]
        return [_jpeg(header) for header in headers]
    if page.compression in JPEG_2000:
        return [_jpeg_2000(ycbcr=True), _jpeg_2000(ycbcr=False)][page.compression != APERIO_YCBCR_J2K :]
    return [lambda data, index, reduction: shrink(np.asarray(page.decode(data, index)[0])[0], reduction)]


def shrink(pixels: np.ndarray, factor: int) -> np.ndarray:
    """Average blocks of `factor` × `factor` pixels."""
    if factor == 1:
        return pixels
    height, width = pixels.shape[:2]
    if height % factor or width % factor:
        pixels = cv2.copyMakeBorder(pixels, 0, -height % factor, 0, -width % factor, cv2.BORDER_REPLICATE)
    return cv2.resize(pixels, (-(-width // factor), -(-height // factor)), interpolation=cv2.INTER_AREA)


def _jpeg(header: bytes) -> Decoder:
    def decode(data: bytes, index: int, reduction: int) -> np.ndarray:
        stream = b"".join((data[:2], header, data[2:]))
        height, width = simplejpeg.decode_jpeg_header(stream)[:2]
        # Strict, because libjpeg otherwise paints corrupt data grey and only warns.
        return simplejpeg.decode_jpeg(
            stream, min_height=-(-height // reduction), min_width=-(-width // reduction), strict=True
        )

    return decode


def _jpeg_2000(ycbcr: bool) -> Decoder:
    def decode(data: bytes, index: int, reduction: int) -> np.ndarray:
        image = Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(data))
        image.reduce = reduction.bit_length() - 1
        image.load()
        pixels = np.asarray(image)
        return cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB) if ycbcr else pixels

    return decode
