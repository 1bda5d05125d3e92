"""Opening a slide with the reader that suits what its file holds, whatever it is called."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import openslide
import tifffile

from wsi_pipeline.stages.common.errors import PipelineError, SlideError
from wsi_pipeline.stages.slides.find.dicom_series import check_one_scan, series_of
from wsi_pipeline.stages.slides.find.names import is_folder
from wsi_pipeline.stages.slides.find.sampling import companions
from wsi_pipeline.stages.slides.formats.openslide_reader import OpenSlideReader
from wsi_pipeline.stages.slides.formats.tiff.file import TIFF_SIGNATURES, check_whole, parse_tiff
from wsi_pipeline.stages.slides.formats.tiff.reader import TiffReader, aperio_value, has_one_scan, needs_stitching
from wsi_pipeline.stages.slides.formats.tiff.tiles import has_mislabelled_colours
from wsi_pipeline.stages.slides.geometry import check_size
from wsi_pipeline.stages.slides.remote import requests
from wsi_pipeline.stages.slides.remote.byte_files import open_bytes
from wsi_pipeline.stages.slides.remote.location import Location, Remote
from wsi_pipeline.stages.slides.remote.retrying import is_transient, with_retries
from wsi_pipeline.stages.slides.remote.scratch import ScratchFolder, copy_slide
from wsi_pipeline.stages.slides.slide import Slide

HEAD_BYTES = 132
# By how they start, the files that are found in place of a slide.
NOT_SLIDES = {
    (b"PK\x03\x04", b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!"): "it is an archive. Unpack it.",
    (b"version https://git-lfs", b"/annex/objects"): "it is only a Git pointer to the slide. Fetch the file itself.",
    (b"<!doctype html", b"<!DOCTYPE html", b"<!DOCTYPE HTML", b"<html"): "it is a web page. Download the slide again.",
    (b"<?xml", b"<Error>", b'{"'): "it is text, such as a server's error message. Download the slide again.",
    (bytes(HEAD_BYTES),): "it starts with zeros, as an unfinished download does. Let it finish, or fetch it again.",
}


def open_slide(path: Location) -> Slide:
    """Open a slide file, an OME-Zarr folder, or any one file of a DICOM series.

    A remote slide that cannot be read in place is copied, and the copy is removed when the slide is closed.
    """
    if isinstance(path, Path) or not needs_a_copy(path):
        return with_retries(lambda: _open_in_place(path))
    with ExitStack() as resources:
        scratch = resources.enter_context(ScratchFolder())
        slide = open_slide(copy_to_disk(path, scratch.path))
        slide.resources.enter_context(resources.pop_all())
    return slide


def needs_a_copy(path: Remote) -> bool:
    """Tell whether a remote slide must be on a disk to give the pixels that it would give there."""
    if is_folder(path):
        return False
    if not requests.object_info(path.url).takes_ranges and not path.is_dir():
        return True
    with _unless_malformed(), open_bytes(path) as file, parse_tiff(file, path.name) as tiff:
        return not _tifffile_matches_openslide(tiff)
    return True


def copy_to_disk(path: Remote, folder: Path) -> Path:
    """Copy all the files of a remote slide into a folder, and return the one to open."""
    other_files = [file for file in companions(path) if isinstance(file, Remote)]
    return copy_slide(path, [*path.series, *other_files], folder)


def openslide_miscolours_tiff(path: Location) -> bool:
    """Tell whether a TIFF's tags name the wrong colour space for its tiles. OpenSlide would trust them."""
    with _unless_malformed(), open_bytes(path) as file, parse_tiff(file, path.name) as tiff:
        pages = [page.aspage() for page in tiff.pages]
        return any(has_mislabelled_colours(page, file) for page in pages if page.is_tiled)
    return False


def openslide_miscolours_dicom(series: list[Location]) -> bool:
    """Tell the same of a DICOM series."""
    from wsi_pipeline.stages.slides.formats.dicom_reader import frame_colours

    for path in series:
        with _unless_malformed():
            colours = frame_colours(path)
            if colours and colours.is_mislabelled:
                return True
    return False


def _open_in_place(path: Location) -> Slide:
    if is_folder(path):
        from wsi_pipeline.stages.slides.formats.zarr_reader import ZarrReader

        return _first_that_opens("OME-Zarr", lambda: ZarrReader(path))
    if isinstance(path, Remote):
        return _first_that_opens("TIFF", lambda: TiffReader(path))
    return _open_file(path)


def _open_file(path: Path) -> Slide:
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if not head:
        raise SlideError("the file is empty. If it is being downloaded, let that finish; otherwise copy it again.")
    vendor = openslide.OpenSlide.detect_format(path)
    is_tiff = head.startswith(TIFF_SIGNATURES)
    if head[128:] == b"DICM" and (vendor == "dicom" or not is_tiff):
        return _open_dicom(path)
    if is_tiff:
        return _open_tiff(path, vendor)
    if head.startswith(b"ZISRAWFILE"):
        from wsi_pipeline.stages.slides.formats.czi_reader import CziReader

        return _first_that_opens("CZI", lambda: OpenSlideReader(path), lambda: CziReader(path))
    if vendor:  # This comes before pictures, since the file that names a MIRAX slide is a JPEG.
        return _first_that_opens(vendor, lambda: OpenSlideReader(path))
    if path.suffix.lower() == ".mrxs":
        raise SlideError(f"its pixels belong in the folder {path.stem} beside it, with Slidedat.ini. Copy that too.")
    is_png = head.startswith(b"\x89PNG")
    if is_png or head.startswith(b"\xff\xd8\xff"):
        from wsi_pipeline.stages.slides.formats.picture_reader import PictureReader

        return _first_that_opens("PNG" if is_png else "JPEG", lambda: PictureReader(path, is_png))
    for starts, cause in NOT_SLIDES.items():
        if head.startswith(starts):
            raise SlideError(cause)
    raise SlideError(
        "no reader can open it: it is damaged or in an unsupported format. Copy it again, or convert it to OME-TIFF."
    )


def _open_tiff(path: Path, vendor: str | None) -> Slide:
    if vendor in (None, "generic-tiff"):
        # OpenSlide takes an OME-TIFF for a generic one, and misses its pyramid and resolution.
        return _first_that_opens("TIFF", lambda: TiffReader(path), lambda: OpenSlideReader(path))
    if vendor != "hamamatsu":  # NDPI is only nearly TIFF, and OpenSlide checks it as it opens it.
        with _unless_malformed(), open_bytes(path) as file, parse_tiff(file, path.name) as tiff:
            check_whole(tiff, file)
        if openslide_miscolours_tiff(path):
            return _first_that_opens("TIFF", lambda: TiffReader(path))
    return _first_that_opens("TIFF", lambda: OpenSlideReader(path), lambda: TiffReader(path))


def _open_dicom(path: Path) -> Slide:
    from wsi_pipeline.stages.slides.formats.dicom_reader import DicomReader

    series = series_of(path)
    check_one_scan(series)
    if openslide_miscolours_dicom(series):
        return _first_that_opens("DICOM", lambda: DicomReader(path, series))
    return _first_that_opens("DICOM", lambda: OpenSlideReader(path), lambda: DicomReader(path, series))


def _tifffile_matches_openslide(tiff: tifffile.TiffFile) -> bool:
    """Tell whether `TiffReader` gives a file the pixels that it has on a disk, where OpenSlide may read it."""
    first = tiff.pages.first
    if not tiff.is_svs:
        maker = f"{first.software} {first.tags.valueof('Make')} {first.description[:6]}"
        is_scanners = has_one_scan(tiff) or tiff.is_scn or tiff.is_avs or re.search("MedScan|Huron|Aperio", maker)
        return not is_scanners and not needs_stitching(tiff)
    levels = [level.keyframe for level in tiff.series[0].levels]
    tiled = [page.offset for page in tiff.pages if page.aspage().is_tiled]
    has_every_tile = all(all(page.databytecounts) for page in levels)  # OpenSlide fills gaps from other levels.
    return bool(aperio_value(tiff, "MPP")) and tiled == [page.offset for page in levels] and has_every_tile


def _first_that_opens(kind: str, *readers: Callable[[], Slide]) -> Slide:
    causes = []
    for reader in readers:
        try:
            slide = reader()
        except Exception as error:
            if not _is_a_parsers(error):
                raise
            causes.append(str(error) or type(error).__name__)
        else:
            with slide.closed_on_error():
                check_size(slide.levels[0].width, slide.levels[0].height)
            return slide
    raise SlideError(
        f"it is {kind}, but no reader can open it ({'; '.join(causes)}). "
        "It may be cut short or damaged: copy it again, or convert it to OME-TIFF."
    )


@contextmanager
def _unless_malformed() -> Iterator[None]:
    """Give up a look at a header that cannot be parsed. The reader that is tried next says what is wrong."""
    try:
        yield
    except Exception as error:
        if not _is_a_parsers(error):
            raise


def _is_a_parsers(error: Exception) -> bool:
    """A damaged header can trip a parser in any way, so that is every error but ours and the disk's."""
    return not isinstance(error, PipelineError | PermissionError) and not is_transient(error)
