"""Which DICOM files belong together, and what their headers say."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.remote.byte_files import open_bytes
from wsi_pipeline.stages.slides.remote.location import Location, Remote, children
from wsi_pipeline.stages.slides.remote.retrying import Unreachable

SERIES_UID, SHARED_GROUPS = 0x0020000E, 0x52009229


def is_dicom(path: Location) -> bool:
    return path.suffix.lower() == ".dcm"


def series_in(folder: Location, given: Iterable[Location]) -> dict[str | None, list[Location]]:
    """Group the given files and their neighbours by series. Those that cannot be read are under None."""
    files = {}
    with suppress(OSError, Unreachable):  # Files that are signed one by one have no folder that can be listed.
        files = {path.name: path for path, _ in children(folder) if is_dicom(path) and not path.name.startswith(".")}
    paths = sorted((files | {path.name: path for path in given}).values(), key=lambda path: path.name)
    series = defaultdict(list)
    with ThreadPoolExecutor(8 if isinstance(folder, Remote) else 1) as pool:
        for path, uid in zip(paths, pool.map(_series_uid, paths), strict=True):
            series[uid].append(path)
    return series


def series_of(path: Location) -> list[Location]:
    return next(parts for parts in series_in(path.parent, [path]).values() if path in parts)


def several_scans(series: Iterable[Location]) -> list[str]:
    """Return the sizes of a series' finest images, if they differ. A reader would take one for a level."""
    images = []
    for path in series:
        with open_bytes(path) as file, file.stream() as stream, suppress(Exception):  # The reader names damage.
            if "VOLUME" in (header := read_header(stream, SHARED_GROUPS)).ImageType:
                spacing = float(header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing[0])
                images.append((header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows, spacing))
    width, height, finest = max(images, default=(0, 0, 0))
    # Some converters give every level the finest one's spacing, but a level keeps its proportions.
    others = {
        (w, h) for w, h, spacing in images if spacing < 1.02 * finest and abs(w * height / width - h) > 2 + h / 50
    }
    return [f"{w} × {h}" for w, h in [(width, height), *sorted(others)]] if others else []


def check_one_scan(series: Iterable[Location]) -> None:
    if sizes := several_scans(series):
        raise SlideError(
            f"this DICOM series holds {len(sizes)} scanned images ({', '.join(sizes)}). "
            "Put the files of each in a folder of their own."
        )


def read_header(stream: IO[bytes], last: int) -> Any:
    """Parse no further than the tag `last`: megabytes of frames' positions may follow."""
    from pydicom.filereader import read_partial

    return read_partial(stream, stop_when=lambda tag, *_: tag > last)  # type: ignore[arg-type]


def _series_uid(path: Location) -> str | None:
    try:
        with open_bytes(path) as file, file.stream() as stream:
            uid = str(read_header(stream, SERIES_UID).SeriesInstanceUID)
    except Exception as error:  # The slide fails later, alone, with the reader's account of why.
        if type(error) is Unreachable:  # An outage must not split a series into slides.
            raise
        return None
    return uid if not uid.strip("0123456789.") else None
