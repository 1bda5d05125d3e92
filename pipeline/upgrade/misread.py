"""Recognising the slides that the releases of formats 1 and 2 read wrongly, whose stores must be made again.

A store does not say whether its pixels were true, so this looks at the slide's file: at its headers and a few stored
tiles. It is asked only when an old store is about to be used, and never in a cached run.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import openslide
import tifffile

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.find.dicom_series import is_dicom, scan_sizes, series_of
from wsi_pipeline.stages.slides.find.finding import SlideFile
from wsi_pipeline.stages.slides.find.names import has_extension, is_folder
from wsi_pipeline.stages.slides.formats.dicom_reader import frame_colours
from wsi_pipeline.stages.slides.formats.ome import ome_images
from wsi_pipeline.stages.slides.formats.opening import open_slide, openslide_miscolours_tiff
from wsi_pipeline.stages.slides.formats.scans import choose_scans
from wsi_pipeline.stages.slides.formats.stored_image import Layer
from wsi_pipeline.stages.slides.formats.tiff.file import TIFF_SIGNATURES, TiffLayout, is_cut_short, parse_tiff
from wsi_pipeline.stages.slides.formats.tiff.images import tiff_images
from wsi_pipeline.stages.slides.formats.tiff.reader import has_one_scan, needs_stitching
from wsi_pipeline.stages.slides.geometry import TOLERANCE
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile, open_bytes
from wsi_pipeline.stages.slides.remote.location import Location, Remote
from wsi_pipeline.stages.slides.remote.retrying import Unreachable
from wsi_pipeline.stages.slides.slide import DamagedPixels

WRONG_COLOURS = "an earlier release read it in the wrong colours"
FIRST_IMAGE = "its earlier results covered only the first image of its file"
PADDING_TIFFFILE = (2026, 11, 12)  # From this release on, tifffile pads a cut-off tile with black.
GREY_LEVELS_APART = 0.5  # on average; where the decoding has not changed, only rounding differs


def why_misread(
    slide: SlideFile, *, first_image_only: bool, fallback_mpp: float | None, made: float, out: Path
) -> str | None:
    """Return why a slide's results in format 1 or 2 came from wrong pixels, or None if they are sound.

    Args:
        slide: the file that they were made from.
        first_image_only: whether they may date from format 1, which took a file's first image for the slide.
        fallback_mpp: the fallback resolution that they used, if any.
        made: when they were written, in seconds since the epoch.
        out: their output folder, whose job records give the libraries' versions.

    Raises:
        OSError, Unreachable: the file cannot be read now, so the question stays open.
    """
    try:
        if fallback_mpp and _states_another_resolution(slide.path, fallback_mpp):
            return "the resolution that its file states was overlooked"
        if is_folder(slide.path):
            return _misread_zarr(slide.path, made)
        if is_dicom(slide.path):
            return _misread_dicom(slide.parts or series_of(slide.path), first_image_only, out)
        return _misread_tiff(slide.path, first_image_only, out)
    except Unreachable:
        raise
    except SlideError as refusal:
        return f"it is now refused: {refusal}".removesuffix(".")
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError):
        return None  # Its headers trip tifffile or pydicom, so OpenSlide read it, and still does.


def _states_another_resolution(path: Location, fallback_mpp: float) -> bool:
    with open_slide(path) as slide:
        return slide.mpp is not None and abs(slide.mpp.x / fallback_mpp - 1) > TOLERANCE


def _misread_dicom(series: Sequence[Location], first_image_only: bool, out: Path) -> str | None:
    if first_image_only and len(scan_sizes(series)) > 1:
        return FIRST_IMAGE
    levels = [colours for colours in map(frame_colours, series) if colours]
    # OpenSlide trusted the header. What it refuses, such as YBR_FULL, was read by the JPEG's own markers.
    if any(level.is_mislabelled and level.photometric != "YBR_FULL" for level in levels):
        return WRONG_COLOURS
    # OpenSlide 4.0.0 also converted RGB frames as if they were YCbCr.
    converted = any(not level.holds_ycbcr and (level.is_jpeg or level.photometric == "YBR_ICT") for level in levels)
    if converted and any(version[:3] == (4, 0, 0) for version in _versions_used("openslide-bin", out)):
        return WRONG_COLOURS
    return None


def _misread_tiff(path: Location, first_image_only: bool, out: Path) -> str | None:
    if has_extension(path, ".ndpi"):
        return None
    with open_bytes(path) as file:
        if not file.read(0, 4).startswith(TIFF_SIGNATURES):
            return None
        with parse_tiff(file, path.name) as tiff:
            if _was_read_by_openslide(path, tiff):
                return WRONG_COLOURS if openslide_miscolours_tiff(path) else None
            if needs_stitching(tiff):
                return "its overlapping tiles were not stitched"
            if tiff.is_scn:
                return None
            if not has_one_scan(tiff) and is_cut_short(tiff, file):
                return "its file is cut short, and may have held more images"
            images = tiff_images(tiff, file)
            scans = images[:1] if has_one_scan(tiff) else choose_scans(images).scans
            if first_image_only and ([scan.number for scan in scans] != [1] or _is_one_of_an_ome_set(tiff)):
                return FIRST_IMAGE
            was_padded = any(version >= PADDING_TIFFFILE for version in _versions_used("tifffile", out))
            for scan in scans:
                series = tiff.series[scan.number - 1]
                layer = scan.layers()[0]
                if _tifffile_gives_other_colours(series, layer, file):
                    return WRONG_COLOURS
                if was_padded and _has_a_cut_off_tile(series, layer):
                    return "a cut-off tile was padded with black"
    return None


def _was_read_by_openslide(path: Location, tiff: tifffile.TiffFile) -> bool:
    if isinstance(path, Remote):  # It may have been on a disk then.
        return tiff.is_svs or tiff.is_philips or tiff.is_scn
    if openslide.OpenSlide.detect_format(path) in (None, "generic-tiff"):
        return False
    with suppress(openslide.OpenSlideError), openslide.OpenSlide(path):
        return True
    return False


def _is_one_of_an_ome_set(tiff: tifffile.TiffFile) -> bool:
    """In a set of files with an image each, every header lists the first file's image first."""
    return bool(tiff.ome_metadata and tiff.series[0].kind != "ome" and len(ome_images(tiff.ome_metadata)) > 1)


def _tifffile_gives_other_colours(series: Any, layer: Layer, file: ByteFile) -> bool:
    """Decode a few tiles as those releases did: in the stored order, with any fourth sample as alpha."""
    key = series.keyframe
    for index in TiffLayout.of(series.pages[0]).sample_indices():
        with suppress(DamagedPixels, ValueError, RuntimeError):
            true = layer.tile(index)
            if true is None:
                continue
            planes = []
            for page in series.pages:
                layout = TiffLayout.of(page)
                for number in range(index, layout.count * key.shaped[0], layout.count):
                    data = layout.read(file, number)
                    planes.append(key.decode(data, number, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0][0])
            earlier = np.concatenate(planes, axis=2).astype(float)
            if earlier.shape[2] == 4:
                alpha = earlier[..., 3:] / 255
                earlier = earlier[..., :3] * alpha + 255 * (1 - alpha)
            region = layer.grid.region(index)
            inside = np.s_[: region.height, : region.width]
            if np.abs(earlier[inside] - true[inside]).mean() > GREY_LEVELS_APART:
                return True
    return False


def _has_a_cut_off_tile(series: Any, layer: Layer) -> bool:
    """Decode every tile, since nothing else shows it. Only codecs such as LZW were padded."""
    if series.keyframe.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:
        return False
    for index in range(layer.grid.count):
        try:
            layer.tile(index)
        except DamagedPixels as damage:
            if "cut off" in str(damage):
                return True
    return False


def _misread_zarr(root: Location, made: float) -> str | None:
    """Absent chunks were read as glass. That was wrong if tissue is missing, or if some came after the results."""
    if isinstance(root, Remote):
        return None
    from wsi_pipeline.stages.slides.find.zarr_files import METADATA_FILES, ZarrFolder
    from wsi_pipeline.stages.slides.formats.zarr_reader import check_absent_chunks

    levels = [Path(str(level)) for pyramid in ZarrFolder(root).pyramids() for level in pyramid.levels]
    chunks = [file for level in levels for file in level.rglob("*") if file.name not in METADATA_FILES]
    arrivals = [file.stat().st_ctime for file in chunks if file.is_file()]
    if arrivals and min(arrivals) < made < max(arrivals):
        return "its copy was unfinished when it was read"
    check_absent_chunks(root)
    return None


def _versions_used(package: str, out: Path) -> set[tuple[int, ...]]:
    """Return the releases of a library that the folder's jobs of formats 1 and 2 ran with."""
    versions = set()
    for path in out.glob("jobs/2*.json"):
        with suppress(OSError, ValueError, LookupError):
            job = json.loads(path.read_bytes())
            if job["format"] <= 2:
                versions.add(tuple(map(int, job["versions"][package].split(".")[:3])))
    return versions
