"""Choosing a reader by what the file holds, whatever it is called."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import openslide

from wsi_pipeline.stages.common.errors import PipelineError, SlideError
from wsi_pipeline.stages.slides.find.dicom_series import check_one_scan, series_of
from wsi_pipeline.stages.slides.find.names import is_folder
from wsi_pipeline.stages.slides.formats.openslide_reader import OpenSlideReader
from wsi_pipeline.stages.slides.formats.sampling import companions
from wsi_pipeline.stages.slides.formats.tiff_layout import TIFF_SIGNATURES, parsing
from wsi_pipeline.stages.slides.formats.tiff_reader import TiffReader, reads_as_on_disk
from wsi_pipeline.stages.slides.geometry import check_size
from wsi_pipeline.stages.slides.remote.byte_files import RemoteFile, open_bytes
from wsi_pipeline.stages.slides.remote.location import Location, Remote
from wsi_pipeline.stages.slides.remote.retrying import is_passing, patiently
from wsi_pipeline.stages.slides.remote.scratch import scratch_copy
from wsi_pipeline.stages.slides.slide import Slide

NOT_SLIDES = {
    (b"PK\x03\x04", b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!"): "it is an archive. Unpack it.",
    (b"version https://git-lfs", b"/annex/objects"): "it is only a Git pointer to the slide. Fetch the file itself.",
    (b"<!doctype html", b"<!DOCTYPE html", b"<!DOCTYPE HTML", b"<html"): "it is a web page. Download the slide again.",
}

Reader = Callable[[], Slide]


def open_slide(path: Location) -> Slide:
    """Open a slide file, an OME-Zarr folder, or any one file of a DICOM series."""
    return patiently(lambda: _open(path))


def _open(path: Location) -> Slide:
    if is_folder(path):
        from wsi_pipeline.stages.slides.formats.zarr_reader import ZarrReader

        return _first_that_opens("OME-Zarr", lambda: ZarrReader(path))
    if isinstance(path, Path):
        return _open_on_disk(path)
    if _takes_ranges(path):
        return _first_that_opens("TIFF", lambda: TiffReader(path))
    with ExitStack() as held:
        files = [*path.series, *(each for each in companions(path) if isinstance(each, Remote))]
        slide = _open_on_disk(held.enter_context(scratch_copy(files, path)))
        slide.closing.enter_context(held.pop_all())
    return slide


def _takes_ranges(path: Remote) -> bool:
    with open_bytes(path) as file:
        try:
            with parsing(file, path.name) as tiff:
                return isinstance(file, RemoteFile) and reads_as_on_disk(tiff, file)
        except PipelineError:
            raise
        except Exception:  # It is no TIFF, or one that only OpenSlide makes sense of.
            return False


def _open_on_disk(path: Path) -> Slide:
    with path.open("rb") as file:
        if not (head := file.read(132)):
            raise SlideError("the file is empty. Copy it again.")
    by_openslide, by_tifffile = (lambda: OpenSlideReader(path)), (lambda: TiffReader(path))
    vendor = openslide.OpenSlide.detect_format(path)
    if head[128:] == b"DICM" and (vendor == "dicom" or not head.startswith(TIFF_SIGNATURES)):
        check_one_scan(series := series_of(path))
        return _first_that_opens("DICOM", by_openslide, lambda: _open_dicom(path, series))
    if head.startswith(TIFF_SIGNATURES):
        # OpenSlide takes an OME-TIFF for a generic one, and misses its pyramid and resolution.
        generic = vendor in (None, "generic-tiff")
        return _first_that_opens("TIFF", *((by_tifffile, by_openslide) if generic else (by_openslide, by_tifffile)))
    if head.startswith(b"ZISRAWFILE"):
        from wsi_pipeline.stages.slides.formats.czi_reader import CziReader

        return _first_that_opens("CZI", by_openslide, lambda: CziReader(path))
    if vendor:  # before pictures: the file that names a MIRAX slide is a JPEG
        return _first_that_opens(vendor, by_openslide)
    if path.suffix.lower() == ".mrxs":
        raise SlideError(f"its pixels belong in the folder {path.stem} beside it, with Slidedat.ini. Copy that too.")
    if (png := head.startswith(b"\x89PNG")) or head.startswith(b"\xff\xd8\xff"):
        from wsi_pipeline.stages.slides.formats.picture_reader import PictureReader

        return _first_that_opens("PNG" if png else "JPEG", lambda: PictureReader(path, png))
    unknown = (
        "no reader can open it: it is damaged or in an unsupported format. Copy it again, or convert it to OME-TIFF."
    )
    raise SlideError(next((cause for starts, cause in NOT_SLIDES.items() if head.startswith(starts)), unknown))


def _open_dicom(path: Path, series: list[Location]) -> Slide:
    from wsi_pipeline.stages.slides.formats.dicom_reader import DicomReader

    return DicomReader(path, series)


def _first_that_opens(kind: str, *readers: Reader) -> Slide:
    causes = []
    for reader in readers:
        try:
            slide = reader()
        except Exception as error:  # A damaged header can trip a parser in any way.
            if isinstance(error, PipelineError | PermissionError) or is_passing(error):
                raise
            causes.append(str(error) or type(error).__name__)
        else:
            with slide.opening():
                check_size(slide.levels[0].width, slide.levels[0].height)
            return slide
    raise SlideError(
        f"it is {kind}, but no reader can open it ({'; '.join(causes)}). "
        "It may be cut short or damaged: copy it again, or convert it to OME-TIFF."
    )
