"""The images in a TIFF file, and how their stored tiles are decoded."""

from collections.abc import Sequence
from fractions import Fraction
from functools import cache, partial
from typing import Any

import numpy as np
import tifffile

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.ome import ome_images
from wsi_pipeline.stages.slides.formats.stored_image import Layer, StoredImage
from wsi_pipeline.stages.slides.formats.tiff_layout import TiffLayout
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile
from wsi_pipeline.stages.slides.slide import DamagedPixels, Mpp, not_brightfield, not_one_plane, stated_mpp

MICRONS_A_UNIT = {2: 25_400.0, 3: 10_000.0, 4: 1000.0, 5: 1.0}
CONVERTING_CODECS = (6, 7, 33003, 33004, 33005, 33007, 34712, 34892)  # JPEG and JPEG 2000 give RGB themselves

Page = tifffile.TiffPage | tifffile.TiffFrame


def tiff_images(tiff: tifffile.TiffFile, file: ByteFile) -> list[StoredImage]:
    """Return an image for each of tifffile's series."""
    described = ome_images(tiff.ome_metadata, tiff.filename) if tiff.ome_metadata else []
    by_page, images = {each.page: each for each in reversed(described)}, []
    for number, series in enumerate(tiff.series, 1):
        page = series.keyframe
        ome = by_page.get(page.index) or (described[0] if len(described) == number == 1 else None)
        mpp = (ome and ome.mpp) or _tagged_resolution(page)
        name = (
            series.name
            or (ome and ome.name)
            or page.tags.valueof("PageName")
            or page.description * (len(page.description) < 100)
        )
        name, layers = "" if str(name).startswith("{") else str(name), cache(partial(_layers, series, file))
        kind = (page.is_tiled or series.is_pyramidal, page.is_reduced, series.ndim > 2)
        images.append(StoredImage(number, name, page.imagewidth, page.imagelength, mpp, layers, *kind))
    if not images:
        raise ValueError("the TIFF holds no image")
    return images


def tiff_layer(pages: Sequence[Page], file: ByteFile) -> Layer:
    """Join a level's pages, and each page's planes, into colour tiles."""
    key: Any = pages[0].keyframe
    channels = key.samplesperpixel * len(pages)
    if key.dtype != np.uint8 or not (channels == 3 or key.samplesperpixel == channels == 4):
        raise not_brightfield(channels, key.dtype)
    if key.photometric not in (0, 1, 2) and not (key.photometric == 6 and _gives_rgb(key)):
        colours = "CMYK" if key.photometric == 5 else getattr(key.photometric, "name", key.photometric)
        raise SlideError(f"it is stored as {colours}. Export it as 8-bit RGB.")
    if key.compression != 1 and key.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise SlideError(f"no reader supports its compression ({key.compression!r}). Export it with JPEG or LZW.")
    layouts = [TiffLayout.of(page) for page in pages]
    planes = [
        (page, each, plane * each.count)
        for page, each in zip(pages, layouts, strict=True)
        for plane in range(key.shaped[0])
    ]
    decode_segment = key.decode

    def spans(index: int) -> list[tuple[int, int]]:
        return [(layout.offsets[first + index], layout.sizes[first + index]) for _, layout, first in planes]

    def decode(index: int) -> np.ndarray | None:
        parts = []
        for (page, _, first), (offset, size) in zip(planes, spans(index), strict=True):
            if not size:
                return None
            if len(data := file.read(offset, size)) < size:
                raise DamagedPixels("the file is cut short")
            parts.append(
                decode_segment(data, first + index, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0][0]
            )
        return np.concatenate(parts, axis=2) if len(parts) > 1 else parts[0]

    return Layer(layouts[0], decode, lambda indices: file.expect(span for index in indices for span in spans(index)))


def _gives_rgb(page: tifffile.TiffPage) -> bool:
    return page.compression in CONVERTING_CODECS and page.planarconfig == 1


def _layers(series: tifffile.TiffPageSeries, file: ByteFile) -> list[Layer]:
    sizes = dict(zip(series.axes, series.shape, strict=True))
    channels = sizes.pop("S", 1) * sizes.pop("C", 1)
    if series.dtype != np.uint8 or channels not in (3, 4):
        raise not_brightfield(channels, series.dtype)
    if set(sizes) != {"X", "Y"}:
        raise not_one_plane(series.axes)
    levels = [[page for page in level if page is not None] for level in series.levels]
    if any(len(pages) < len(level) for pages, level in zip(levels, series.levels, strict=True)):
        raise SlideError(
            "some of the pages that its header lists are missing. Copy it again, or export it as one file."
        )
    return [tiff_layer(pages, file) for pages in levels]


def _tagged_resolution(page: tifffile.TiffPage) -> Mpp:
    tags = [page.tags.valueof(name) for name in ("XResolution", "YResolution")]
    unit = MICRONS_A_UNIT.get(page.tags.valueof("ResolutionUnit", 1))
    return (
        stated_mpp(*(unit / Fraction(*tag) for tag in tags)) if unit and all(tag and all(tag) for tag in tags) else None
    )
