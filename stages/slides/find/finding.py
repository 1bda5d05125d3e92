"""From what the user typed to a list of slides with distinct ids."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import is_table, read_table
from wsi_pipeline.stages.common.tables.rows import check_size
from wsi_pipeline.stages.slides.find import names
from wsi_pipeline.stages.slides.find.dicom_series import is_dicom, series_in
from wsi_pipeline.stages.slides.find.folders import UNSUPPORTED, Search, matches
from wsi_pipeline.stages.slides.find.names import ends, is_folder, slide_id
from wsi_pipeline.stages.slides.remote import requests as remote
from wsi_pipeline.stages.slides.remote.location import Location, Remote, absolute, locate
from wsi_pipeline.stages.slides.remote.redaction import without_secrets
from wsi_pipeline.stages.slides.remote.retrying import Unreachable

LONGEST_ID = 230  # bytes; a file name has 255, and ours add suffixes

Given = tuple[Location, float | None]
"""A slide's file, and the resolution that a manifest gives it."""


@dataclass(frozen=True)
class SlideFile:
    """`path` is what a reader opens. A DICOM series lists all of its files in `parts`."""

    id: str
    path: Location
    parts: tuple[Location, ...] = ()
    mpp: float | None = None


def slide_files(
    sources: Sequence[str | os.PathLike[str]], warn: Callable[[str], None], is_result: Callable[[Location], bool]
) -> list[SlideFile]:
    """Expand files, folders, globs and manifests, and return the slides in order of id."""
    given, search = dict[Location, float | None](), Search(is_result)
    try:
        for path, mpp in (each for source in sources for each in _expand(locate(source), search)):
            if ends(path, names.UNSUPPORTED):
                search.skip(path, UNSUPPORTED)
            elif given.setdefault(path := absolute(path), mpp) != mpp:
                raise UsageError(f"{path} is given twice, with different resolutions. Keep one.")
        slides = _dicom_series({path: mpp for path, mpp in given.items() if is_dicom(path)})
    except Unreachable as error:
        raise UsageError(f"Cannot find the slides: {error}") from None
    for notice in search.notices(set(given)):
        warn(notice)
    slides += [SlideFile(slide_id(path), path, mpp=mpp) for path, mpp in given.items() if not is_dicom(path)]
    if not slides:
        raise UsageError("No slides were found. Give slide files, a folder of them, or a table with a path column.")
    _check_ids(slides)
    return sorted(slides, key=lambda slide: slide.id)


def _expand(source: Location, search: Search) -> Iterator[Given]:
    if isinstance(source, Remote) and "*" in str(source):
        exists = False
    else:  # A web server need not show a Zarr folder itself.
        exists = os.path.lexists(source) if isinstance(source, Path) else ends(source, names.ZARR) or source.exists()
    if exists and is_table(source.name) and source.is_file():
        yield from _in_manifest(source, search)
    elif exists:
        yield from ((path, None) for path in _named(source, search))
    elif found := matches(source):
        yield from ((path, None) for path in search.slides_among(found))
    else:
        raise UsageError(f"{source}: no such file or folder, and nothing matches it as a pattern. Check the path.")


def _named(path: Location, search: Search) -> list[Location]:
    return search.slides_among([(path, True)]) if not ends(path, names.ZARR) and is_folder(path) else [path]


def _in_manifest(manifest: Location, search: Search) -> Iterator[Given]:
    table_file = cast(Path, manifest)  # Tables use only its name and `open`.
    if isinstance(manifest, Remote):
        check_size(table_file, size=remote.facts(manifest.url).size or 0)
    try:
        table = read_table(table_file, ["path"])
        resolutions = table.numbers("mpp") if table.has("mpp") else [None] * len(table.lines)
    except UsageError as error:  # It may quote a cell.
        raise UsageError(without_secrets(str(error))) from None
    for name, mpp, line in zip(table.column("path"), resolutions, table.lines, strict=True):
        if not name or (mpp is not None and not 0.05 <= mpp <= 8):
            raise UsageError(f"{manifest}, line {line}: give a path, and an mpp between 0.05 and 8 or none.")
        path = locate(name)
        if isinstance(path, Path) and not path.is_absolute():
            beside = manifest.parent / str(path)
            if (
                isinstance(manifest, Remote)
                and without_secrets(f"{manifest.parent}/{name}") != f"{manifest.parent}/{name}"
            ):
                raise UsageError(f"{manifest}, line {line}: give a signed slide's full address.")
            if isinstance(beside, Remote) or not path.exists():
                path = beside
            elif beside.exists() and not beside.samefile(path):
                raise UsageError(
                    f"{manifest}, line {line}: {name} is both here and beside the table. Give its full path."
                )
        try:
            yield from ((found, mpp) for found in _named(path, search))
        except Unreachable:  # It fails later, alone, like any other row.
            yield path, mpp


def _dicom_series(files: dict[Location, float | None]) -> list[SlideFile]:
    """Make one slide of each series that a given file belongs to, named after its folder if it is alone there."""
    slides = []
    by_folder = defaultdict(list)
    for path in files:
        by_folder[str(path.parent)].append(path)  # As text, a folder is the same under any signature.
    for wanted in by_folder.values():
        series = series_in(folder := wanted[0].parent, wanted)
        unreadable = series.pop(None, [])
        if len(series) == 1:
            # OpenSlide would pass over a broken file of the series, and might take a coarser level for the finest.
            series = {folder.name: [*unreadable, *next(iter(series.values()))]}
        else:
            slides += [SlideFile(slide_id(path), path) for path in unreadable if path in files]
        for name, parts in series.items():
            if chosen := [path for path in parts if path in files]:
                first = (
                    replace(parts[0], series=cast(tuple[Remote], tuple(parts)))
                    if isinstance(parts[0], Remote)
                    else parts[0]
                )
                slides.append(SlideFile(str(name), first, tuple(parts), files[chosen[0]]))
    return slides


def _check_ids(slides: list[SlideFile]) -> None:
    paths = defaultdict(list)
    for slide in slides:
        if not slide.id or len(slide.id.encode(errors="replace")) > LONGEST_ID or not slide.id.isprintable():
            raise UsageError(f"{str(slide.path)!r}: a slide's name must be 1 to {LONGEST_ID} bytes of text. Rename it.")
        paths[slide.id].append(str(slide.path))
    if clashes := [f"{name!r} ({' and '.join(sorted(found))})" for name, found in paths.items() if len(found) > 1]:
        raise UsageError(f"Several slides have one id: {listing(clashes, 5)}. Rename or leave out all but one.")
