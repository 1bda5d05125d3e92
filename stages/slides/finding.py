"""From what the user typed to a list of slides with distinct ids."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from wsi_pipeline.stages.errors import UsageError, listing
from wsi_pipeline.stages.tables import read_table

SLIDE_EXTENSIONS = (
    ".ome.tiff", ".ome.tif", ".ome.btf", ".svs", ".tiff", ".tif", ".btf", ".ndpi", ".mrxs", ".scn", ".bif", ".vms",
    ".vmu", ".svslide", ".czi", ".avs", ".qptiff", ".dcm",
)  # fmt: skip
UNSUPPORTED = (".isyntax", ".i2syntax", ".vsi", ".kfb", ".sdpc", ".lif", ".nd2", ".mds", ".tmap", ".jp2")
TABLES = (".csv", ".tsv", ".txt", ".xlsx")
LONGEST_ID = 230  # bytes; a file name has 255, and ours add suffixes

Warn = Callable[[str], None]


@dataclass(frozen=True)
class SlideFile:
    """`path` is what a reader opens. A DICOM series lists all of its files in `parts`."""

    id: str
    path: Path
    parts: tuple[Path, ...] = ()
    mpp: float | None = None


def slide_id(path: Path) -> str:
    extension = next((known for known in SLIDE_EXTENSIONS if path.name.lower().endswith(known)), path.suffix)
    return path.name[: len(path.name) - len(extension)]


def slide_files(sources: Sequence[str | os.PathLike[str]], warn: Warn) -> list[SlideFile]:
    """Expand files, folders, globs and manifests, and return the slides in order of id."""
    given: dict[Path, float | None] = {}
    for source in sources:
        for path, mpp in _expand(Path(source).expanduser(), warn):
            if given.setdefault(path := Path(os.path.abspath(path)), mpp) != mpp:  # noqa: PTH100 (keeps links' names)
                raise UsageError(f"{path} is given twice, with different resolutions. Keep one.")
    if skipped := sorted(path.name for path in given if path.suffix.lower() in UNSUPPORTED):
        warn(f"Skipped, as no reader supports the format; convert to OME-TIFF: {listing(skipped)}")
    dicom = {path: mpp for path, mpp in given.items() if path.suffix.lower() == ".dcm"}
    slides = _dicom_series(dicom) + [
        SlideFile(slide_id(path), path, mpp=mpp)
        for path, mpp in given.items()
        if path not in dicom and path.suffix.lower() not in UNSUPPORTED
    ]
    if not slides:
        raise UsageError("No slides were found. Give slide files, a folder of them, or a table with a path column.")
    _check_ids(slides)
    return sorted(slides, key=lambda slide: slide.id)


def _expand(source: Path, warn: Warn) -> Iterator[tuple[Path, float | None]]:
    if source.is_dir():
        yield from ((path, None) for path in _in_folder(source, warn))
    elif source.is_file() and source.suffix.lower() in TABLES:
        yield from _in_manifest(source, warn)
    elif os.path.lexists(source):
        yield source, None
    elif matches := [Path(match) for match in glob.glob(str(source), recursive=True)]:  # noqa: PTH207 (may be absolute)
        for match in matches:
            if match.is_dir() or _looks_like_slide(match.name):
                yield from _expand(match, warn)
    else:
        raise UsageError(f"{source}: no such file or folder, and nothing matches it as a pattern. Check the path.")


def _in_folder(folder: Path, warn: Warn) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, onerror=lambda error: warn(f"Cannot list {error.filename}.")):
        folders[:] = [name for name in folders if not name.startswith(".") and not name.endswith(".zarr")]
        yield from (Path(parent, name) for name in names if _looks_like_slide(name))


def _looks_like_slide(name: str) -> bool:
    return name.lower().endswith(SLIDE_EXTENSIONS + UNSUPPORTED) and not name.startswith(".")


def _in_manifest(manifest: Path, warn: Warn) -> Iterator[tuple[Path, float | None]]:
    table = read_table(manifest, ["path"])
    resolutions = table.numbers("mpp") if table.has("mpp") else [None] * len(table.lines)
    for name, mpp, line in zip(table.column("path"), resolutions, table.lines, strict=True):
        if not name or (mpp is not None and not 0.05 <= mpp <= 8):
            raise UsageError(f"{manifest}, line {line}: give a path, and an mpp between 0.05 and 8 or none.")
        beside, here = manifest.parent / Path(name).expanduser(), Path(name)
        if beside.exists() and here.exists() and not beside.samefile(here):
            raise UsageError(f"{manifest}, line {line}: {name} is both here and beside the table. Give its full path.")
        path = here if here.exists() else beside
        yield from ((found, mpp) for found in (_in_folder(path, warn) if path.is_dir() else [path]))


def _dicom_series(files: dict[Path, float | None]) -> list[SlideFile]:
    """Make one slide of each series that a given file belongs to, named after its folder if it is alone there."""
    slides = []
    by_folder = defaultdict(list)
    for path in files:
        by_folder[path.parent].append(path)
    for folder, wanted in by_folder.items():
        series = defaultdict(list)
        for path in sorted({*wanted, *(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".dcm")}):
            series[_series_uid(path)].append(path)
        unreadable = series.pop(None, [])
        if len(series) == 1:
            # OpenSlide would pass over a broken file of the series, and might take a coarser level for the finest.
            series = defaultdict(list, {folder.name: [*unreadable, *next(iter(series.values()))]})
        else:
            slides += [SlideFile(slide_id(path), path) for path in unreadable if path in files]
        for name, parts in series.items():
            if chosen := [path for path in parts if path in files]:
                slides.append(SlideFile(str(name), parts[0], tuple(parts), files[chosen[0]]))
    return slides


def _series_uid(path: Path) -> str | None:
    import pydicom

    try:
        uid = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"]).SeriesInstanceUID
    except Exception:  # The slide fails later, alone, with the reader's account of why.
        return None
    return str(uid) if not str(uid).strip("0123456789.") else None


def _check_ids(slides: list[SlideFile]) -> None:
    paths = defaultdict(list)
    for slide in slides:
        if not slide.id or len(slide.id.encode(errors="replace")) > LONGEST_ID or not slide.id.isprintable():
            raise UsageError(f"{str(slide.path)!r}: a slide's name must be 1 to {LONGEST_ID} bytes of text. Rename it.")
        paths[slide.id].append(str(slide.path))
    if clashes := [f"{name!r} ({' and '.join(sorted(found))})" for name, found in paths.items() if len(found) > 1]:
        raise UsageError(f"Several slides have one id: {listing(clashes, 5)}. Rename or leave out all but one.")
