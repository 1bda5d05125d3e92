"""From the files, folders, patterns and manifests that the user typed to a list of slides with distinct ids."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, cast

from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import is_table, read_table
from wsi_pipeline.stages.common.tables.rows import check_size
from wsi_pipeline.stages.slides.find import names
from wsi_pipeline.stages.slides.find.dicom_series import is_dicom, series_in
from wsi_pipeline.stages.slides.find.folders import Search, Skipped
from wsi_pipeline.stages.slides.find.names import has_extension, is_folder, is_zarr, slide_id
from wsi_pipeline.stages.slides.remote import requests
from wsi_pipeline.stages.slides.remote.location import Entry, Location, Remote, absolute, locate, matches
from wsi_pipeline.stages.slides.remote.redaction import without_secrets
from wsi_pipeline.stages.slides.remote.retrying import Unreachable

LONGEST_ID = 230  # bytes; a file name has 255, and ours add suffixes


@dataclass(frozen=True)
class SlideFile:
    """A slide that was found.

    `path` is what a reader opens. A DICOM series lists all of its files in `parts`. `mpp` comes from a manifest.
    """

    id: str
    path: Location
    parts: tuple[Location, ...] = ()
    mpp: float | None = None


class _Given(NamedTuple):
    """A slide's file, and the resolution that a manifest gives it."""

    path: Location
    mpp: float | None = None


def slide_files(
    sources: Sequence[str | os.PathLike[str]], warn: Callable[[str], None], is_result: Callable[[Location], bool]
) -> list[SlideFile]:
    """Return the slides that a call was given, in order of id.

    Args:
        sources: files, folders, glob patterns and manifests, on a disk or remote.
        warn: gets a line for each kind of file that is passed over.
        is_result: tells the files that wsi-pipeline wrote itself, which are never slides.
    """
    search = Search(is_result)
    resolutions: dict[Location, float | None] = {}
    try:
        for source in sources:
            for path, mpp in _expand(locate(source), search):
                if has_extension(path, names.UNSUPPORTED):
                    search.skip(path, Skipped.UNSUPPORTED)
                elif resolutions.setdefault(absolute(path), mpp) != mpp:
                    raise UsageError(f"{absolute(path)} is given twice, with different resolutions. Keep one.")
        slides = _dicom_slides({path: mpp for path, mpp in resolutions.items() if is_dicom(path)})
    except Unreachable as error:
        raise UsageError(f"Cannot find the slides: {error}") from None
    for notice in search.notices(set(resolutions)):
        warn(notice)
    slides += [SlideFile(slide_id(path), path, mpp=mpp) for path, mpp in resolutions.items() if not is_dicom(path)]
    if not slides:
        raise UsageError("No slides were found. Give slide files, a folder of them, or a table with a path column.")
    _check_ids(slides)
    return sorted(slides, key=lambda slide: slide.id)


def _expand(source: Location, search: Search) -> Iterator[_Given]:
    if not _exists(source):
        found = matches(source, is_closed=is_zarr)
        if not found:
            raise UsageError(f"{source}: no such file or folder, and nothing matches it as a pattern. Check the path.")
        yield from map(_Given, search.slides_among(found))
    elif is_table(source.name) and source.is_file():
        yield from _in_manifest(source, search)
    else:
        yield from map(_Given, _slides_at(source, search))


def _exists(source: Location) -> bool:
    if isinstance(source, Path):
        return os.path.lexists(source)
    # A web server need not show a Zarr folder itself.
    return "*" not in str(source) and (is_zarr(source) or source.exists())


def _slides_at(path: Location, search: Search) -> list[Location]:
    """Return the slides in a folder that was given by name. Any other path is taken for a slide."""
    if not is_zarr(path) and is_folder(path):
        return search.slides_among([Entry(path, is_folder=True)])
    return [path]


def _in_manifest(manifest: Location, search: Search) -> Iterator[_Given]:
    table_file = cast(Path, manifest)  # Tables use only its name and `open`.
    if isinstance(manifest, Remote):
        check_size(table_file, size=requests.object_info(manifest.url).size or 0)
    try:
        table = read_table(table_file, ["path"])
        resolutions = table.numbers("mpp") if table.has("mpp") else [None] * len(table.lines)
    except UsageError as error:  # It may quote a cell.
        raise UsageError(without_secrets(str(error))) from None
    for cell, mpp, line in zip(table.column("path"), resolutions, table.lines, strict=True):
        if not cell or (mpp is not None and not 0.05 <= mpp <= 8):
            raise UsageError(f"{manifest}, line {line}: give a path, and an mpp between 0.05 and 8 or none.")
        path = _manifest_path(manifest, cell, line)
        try:
            yield from (_Given(found, mpp) for found in _slides_at(path, search))
        except Unreachable:  # It fails later, alone, like any other row.
            yield _Given(path, mpp)


def _manifest_path(manifest: Location, cell: str, line: int) -> Location:
    """Return the location that a cell names. A relative path starts at the table or at the current folder."""
    path = locate(cell)
    if isinstance(path, Remote) or path.is_absolute():
        return path
    beside = manifest.parent / str(path)
    if isinstance(beside, Remote):
        address = f"{manifest.parent}/{cell}"
        if without_secrets(address) != address:
            raise UsageError(f"{manifest}, line {line}: give a signed slide's full address.")
        return beside
    if not path.exists():
        return beside
    if beside.exists() and not beside.samefile(path):
        raise UsageError(f"{manifest}, line {line}: {cell} is both here and beside the table. Give its full path.")
    return path


def _dicom_slides(resolutions: dict[Location, float | None]) -> list[SlideFile]:
    """Make one slide of each series that a given file belongs to, named after its folder if it is alone there."""
    by_folder = defaultdict(list)
    for path in resolutions:
        by_folder[str(path.parent)].append(path)  # As text, a folder is the same under any signature.
    slides = []
    for given in by_folder.values():
        folder = given[0].parent
        series = series_in(folder, given)
        unreadable = series.pop(None, [])
        if len(series) == 1:
            # OpenSlide would pass over a broken file of the series, and might take a coarser level for the finest.
            (readable,) = series.values()
            series = {folder.name: [*unreadable, *readable]}
        else:
            slides += [SlideFile(slide_id(path), path) for path in unreadable if path in resolutions]
        for name, parts in series.items():
            chosen = [path for path in parts if path in resolutions]
            if not chosen:
                continue
            first = parts[0]
            if isinstance(first, Remote):
                first = replace(first, series=cast(tuple[Remote, ...], tuple(parts)))
            slides.append(SlideFile(str(name), first, parts=tuple(parts), mpp=resolutions[chosen[0]]))
    return slides


def _check_ids(slides: list[SlideFile]) -> None:
    paths = defaultdict(list)
    for slide in slides:
        if not slide.id or len(slide.id.encode(errors="replace")) > LONGEST_ID or not slide.id.isprintable():
            raise UsageError(f"{str(slide.path)!r}: a slide's name must be 1 to {LONGEST_ID} bytes of text. Rename it.")
        paths[slide.id].append(str(slide.path))
    clashes = [f"{name!r} ({' and '.join(sorted(found))})" for name, found in paths.items() if len(found) > 1]
    if clashes:
        raise UsageError(f"Several slides have one id: {listing(clashes, 3)}. Rename or leave out all but one.")
