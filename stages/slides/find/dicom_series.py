"""Which DICOM files make one slide, and what their headers say."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any, NamedTuple

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.remote.byte_files import open_bytes
from wsi_pipeline.stages.slides.remote.location import Location, Remote, children
from wsi_pipeline.stages.slides.remote.requests import Missing
from wsi_pipeline.stages.slides.remote.retrying import Unreachable

SERIES_UID_TAG = 0x0020000E
SHARED_GROUPS_TAG = 0x52009229


class _Volume(NamedTuple):
    """A scan, or one of its levels."""

    width: int
    height: int
    spacing: float


def is_dicom(path: Location) -> bool:
    return path.suffix.lower() == ".dcm"


def series_in(folder: Location, given: Iterable[Location]) -> dict[str | None, list[Location]]:
    """Group the given files and their neighbours by series UID. Those that cannot be read are under None."""
    files = {}
    with suppress(OSError, Unreachable):  # Files that are signed one by one have no folder that can be listed.
        files = {path.name: path for path, _ in children(folder) if is_dicom(path) and not path.name.startswith(".")}
    files |= {path.name: path for path in given}
    paths = [files[name] for name in sorted(files)]
    series = defaultdict(list)
    with ThreadPoolExecutor(8 if isinstance(folder, Remote) else 1) as pool:
        for path, uid in zip(paths, pool.map(_series_uid, paths), strict=True):
            series[uid].append(path)
    return series


def series_of(path: Location) -> list[Location]:
    """Return the files of the series that one file belongs to."""
    return next(files for files in series_in(path.parent, [path]).values() if path in files)


def scan_sizes(series: Iterable[Location]) -> list[str]:
    """Return the size of each scan in a series, largest first. A reader would take a second scan for a level."""
    volumes = [volume for volume in map(_volume, series) if volume]
    if not volumes:
        return []
    largest = max(volumes)

    def is_another_scan(volume: _Volume) -> bool:
        # Some converters give every level the finest one's spacing, but a level keeps its proportions.
        height_as_a_level = volume.width * largest.height / largest.width
        is_as_fine = volume.spacing < 1.02 * largest.spacing
        return is_as_fine and abs(height_as_a_level - volume.height) > 2 + volume.height / 50

    scans = [largest, *sorted(filter(is_another_scan, volumes))]
    return list(dict.fromkeys(f"{scan.width} × {scan.height}" for scan in scans))


def check_one_scan(series: Iterable[Location]) -> None:
    sizes = scan_sizes(series)
    if len(sizes) > 1:
        raise SlideError(
            f"this DICOM series holds {len(sizes)} scanned images ({', '.join(sizes)}). "
            "Put the files of each in a folder of their own."
        )


def read_header(stream: IO[bytes], last_tag: int) -> Any:
    """Parse a file as far as `last_tag`. Megabytes of frames' positions may follow it."""
    from pydicom.filereader import read_partial

    return read_partial(stream, stop_when=lambda tag, *_: tag > last_tag)  # type: ignore[arg-type]


def _volume(path: Location) -> _Volume | None:
    with open_bytes(path) as file, file.stream() as stream, suppress(Exception):  # The reader names any damage.
        header = read_header(stream, SHARED_GROUPS_TAG)
        if "VOLUME" in header.ImageType:
            spacing = header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing[0]
            return _Volume(header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows, float(spacing))
    return None


def _series_uid(path: Location) -> str | None:
    try:
        with open_bytes(path) as file, file.stream() as stream:
            uid = str(read_header(stream, SERIES_UID_TAG).SeriesInstanceUID)
    except Missing:
        return None
    except Unreachable:  # An outage must not split a series into slides.
        raise
    except Exception:  # The slide fails later, alone, with the reader's account of why.
        return None
    is_well_formed = not uid.strip("0123456789.")
    return uid if is_well_formed else None
