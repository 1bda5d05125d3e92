"""The images in a TIFF file, each with its name, its resolution and its pyramid."""

import re
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import tifffile

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.ome import OmeImage, ome_images
from wsi_pipeline.stages.slides.formats.stored_image import Layer, StoredImage
from wsi_pipeline.stages.slides.formats.tiff.tiles import RGB_ORDER, tiff_layer
from wsi_pipeline.stages.slides.geometry import is_plausible, microns_per
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile
from wsi_pipeline.stages.slides.slide import Mpp, not_brightfield, not_one_plane, stated_mpp

RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "µm"}
LONGEST_NAME = 100  # A longer description is metadata.


def tiff_images(tiff: tifffile.TiffFile, file: ByteFile) -> list[StoredImage]:
    """Return an image for each of tifffile's series."""
    images = []
    for number, (series, ome) in enumerate(zip(tiff.series, ome_of_series(tiff), strict=True), 1):
        page = series.keyframe
        image = StoredImage(
            number=number,
            name=_name(series, ome),
            width=page.imagewidth,
            height=page.imagelength,
            mpp=(ome.mpp if ome else None) or _tagged_resolution(page),
            layers=cache(partial(_layers, series, file, ome.order if ome else RGB_ORDER)),
            tiled=page.is_tiled or series.is_pyramidal,
            reduced=page.is_reduced,
            coloured=series.ndim > 2,
        )
        images.append(image)
    if not images:
        raise ValueError("the TIFF holds no image")
    return images


def ome_of_series(tiff: tifffile.TiffFile) -> list[OmeImage | None]:
    """Return what the file's OME-XML says about each of tifffile's series."""
    described = ome_images(tiff.ome_metadata, tiff.filename) if tiff.ome_metadata else []
    by_page: dict[object, OmeImage] = {image.page: image for image in reversed(described)}
    found = [by_page.get(series.keyframe.index) for series in tiff.series]
    if found and not found[0] and len(described) == 1:
        found[0] = described[0]
    return found


def _name(series: tifffile.TiffPageSeries, ome: OmeImage | None) -> str:
    page = series.keyframe
    description = page.description if len(page.description) < LONGEST_NAME else ""
    name = str(series.name or (ome.name if ome else "") or page.tags.valueof("PageName") or description)
    return "" if name.startswith("{") else name


def _layers(series: tifffile.TiffPageSeries, file: ByteFile, order: Sequence[int]) -> list[Layer]:
    sizes = dict(zip(series.axes, series.shape, strict=True))
    channels = sizes.pop("S", 1) * sizes.pop("C", 1)
    if series.dtype != np.uint8 or channels not in (3, 4):
        raise not_brightfield(channels, series.dtype)
    if set(sizes) != {"X", "Y"}:
        raise not_one_plane(series.axes)
    layers = []
    for level in series.levels:
        pages = [page for page in level if page is not None]
        if len(pages) < len(level):
            raise SlideError(
                "some of the pages that its header lists are missing. Copy it again, or export it as one file."
            )
        layers.append(tiff_layer(pages, file, order))
    return layers


def _tagged_resolution(page: tifffile.TiffPage) -> Mpp | None:
    """Return the resolution that a page's tags give, as pixels per some unit."""
    tagged_unit = page.tags.valueof("ResolutionUnit")
    # ImageJ, and so Fiji and QuPath, tag microns as no unit, and name them in the description.
    imagej_unit = re.search(r"^unit=(.+)", page.description, re.MULTILINE) if page.is_imagej else None
    if imagej_unit and tagged_unit not in RESOLUTION_UNITS:
        microns = microns_per(imagej_unit[1])
    else:
        microns = microns_per("inch" if tagged_unit is None else RESOLUTION_UNITS.get(tagged_unit))
    mpp = stated_mpp(*(microns * _pixel_length(page, name) for name in ("XResolution", "YResolution")))
    # Inches are the standard's default, but a writer that names no unit often writes a meaningless number too.
    if mpp and tagged_unit is None and not is_plausible(mpp.x):
        return None
    return mpp


def _pixel_length(page: tifffile.TiffPage, tag: str) -> float:
    """Return the units per pixel, or 0. The tag should hold a fraction, but some writers put a plain number."""
    value = page.tags.valueof(tag, 0)
    pixels, units = value[:2] if isinstance(value, tuple) else (value, 1)
    return units / pixels if pixels else 0.0
