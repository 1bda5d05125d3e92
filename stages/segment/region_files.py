"""Which file holds a slide's regions, and what is in it. A cached run comes here too, so the readers load late."""

import hashlib
import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from wsi_pipeline.stages.common.errors import SlideError, UsageError, listing
from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.slides.find.finding import SlideFile
from wsi_pipeline.stages.slides.find.names import PICTURES, SLIDE_FILES, ZARR

if TYPE_CHECKING:
    from shapely import MultiPolygon

    from wsi_pipeline.stages.segment.regions import Region

SUFFIXES = (".geojson", ".json", ".xml")
EXTENSIONS = SLIDE_FILES + PICTURES + ZARR
# Formats whose scanned bounds may start elsewhere than at the corner of level 0.
WITH_BOUNDS = (".scn", ".mrxs", ".czi", ".bif")
# A folder that changed this lately may change again without its date showing it.
SETTLING_SECONDS = 2


def region_files(slide: str, settings: SegmentSettings) -> tuple[Path | None, Path | None]:
    """Return the files of the regions to include and to exclude."""
    include, exclude = (next(iter(_candidates(each, slide)), None) for each in (settings.include, settings.exclude))
    return include, exclude


def region_keys(slide: SlideFile, settings: SegmentSettings) -> list[str | None]:
    """Return a key of each of those files."""

    def key(content: bytes) -> str:
        # Results under the bare hash had TRIDENT's contours shifted by the bounds, and must not count.
        shifted = slide.path.name.lower().endswith(WITH_BOUNDS) and b'"tissue_id"' in content
        return hashlib.sha256(content).hexdigest() + " from level 0" * shifted

    return [key(path.read_bytes()) if path else None for path in region_files(slide.id, settings)]


def read_region_file(path: Path, origin: tuple[float, float] = (0, 0), classes: Collection[str] = ()) -> "MultiPolygon":
    """Read GeoJSON or XML, in level-0 pixels. `origin` is the corner of the slide's scanned bounds."""
    from wsi_pipeline.stages.segment.regions import merge_regions

    return merge_regions(_regions(path, origin), path, classes)


def files_by_slide(folder: Path) -> dict[str, list[Path]]:
    """Return a folder's region files under the id that their names give, such as `a` for a.xml and a.svs.geojson."""
    try:
        changed = folder.stat().st_mtime
        listed = _listed if time.time() - changed > SETTLING_SECONDS else _listed.__wrapped__
        return listed(folder.absolute(), changed)
    except OSError as error:
        raise UsageError(f"Cannot list the regions in {folder}: {error.strerror}. Give a folder of files.") from error


def only_regions(files: list[Path]) -> list[Path]:
    """Of several files for one slide, pass over those that are something else, such as the record beside an outline."""
    if len(files) < 2:
        return files
    marks = re.compile(rb'"Feature|"coordinates"|<(ASAP_)?Annotations')
    return [file for file in files if file.suffix == ".geojson" or marks.search(file.read_bytes())] or files


def rival_files(slide: str, settings: SegmentSettings) -> list[Path]:
    """Return the slide's files in a folder that has more than one for it."""
    return next((files for each in (settings.include, settings.exclude) if (files := _candidates(each, slide))[1:]), [])


def check_region_folders(slides: Sequence[str], settings: SegmentSettings) -> None:
    for flag, folder, classes in _asked(settings):
        if not any(_candidates(folder, slide) for slide in slides):
            examples = f"{slides[0]}.geojson or {slides[0]}.xml"
            raise UsageError(f"{flag} {folder} has no regions for these slides, such as {examples}.")
        if classes:
            _check_classes(flag, folder, classes)


def misnamed_files(slides: Sequence[str], settings: SegmentSettings) -> list[str]:
    """Name the files that are not read, though they start with the id of a slide that has no other."""
    found = []
    for _, folder, _ in _asked(settings):
        files, ids = files_by_slide(folder), set(slides)
        without = {slide.casefold() for slide in ids - files.keys()}
        for name in sorted(files.keys() - ids):
            starts = {name[: end.start()].casefold() for end in re.finditer(r"[\W_]|$", name)}
            found += [str(folder / files[name][0].name)] * bool(starts & without)
    return list(dict.fromkeys(found))


def _asked(settings: SegmentSettings) -> list[tuple[str, Path, tuple[str, ...]]]:
    both = [
        ("--include", settings.include, settings.include_classes),
        ("--exclude", settings.exclude, settings.exclude_classes),
    ]
    return [(flag, folder, classes) for flag, folder, classes in both if folder]


def _candidates(folder: Path | None, slide: str) -> list[Path]:
    """<id>.geojson comes first."""
    if not folder:
        return []
    return sorted(only_regions(files_by_slide(folder).get(slide, [])), key=lambda file: file.name != f"{slide}.geojson")


@lru_cache(maxsize=4)
def _listed(folder: Path, changed: float) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in SUFFIXES and not path.is_dir():
            extension = max((each for each in EXTENSIONS if path.stem.lower().endswith(each)), key=len, default="")
            for name in {path.stem, path.stem[: len(path.stem) - len(extension)]}:
                files.setdefault(name, []).append(path)
    return files


def _regions(path: Path, origin: tuple[float, float]) -> "list[Region]":
    from wsi_pipeline.stages.segment.geojson import geojson_regions
    from wsi_pipeline.stages.segment.xml_regions import xml_regions

    return (xml_regions if path.suffix.lower() == ".xml" else geojson_regions)(path, origin)


def _check_classes(flag: str, folder: Path, classes: Sequence[str]) -> None:
    """A mistyped class would match nothing, and under --exclude nobody would notice."""
    seen: set[str] = set()
    for path in dict.fromkeys(path for files in files_by_slide(folder).values() for path in files):
        with suppress(SlideError):  # Its slide fails later, alone.
            seen.update(*(region.classes for region in _regions(path, (0, 0))))
        if seen >= set(classes):
            return
    raise UsageError(
        f"{flag}-classes: no region in {folder} has the class {listing(sorted(set(classes) - seen))}. "
        f"Its classes are: {listing(sorted(seen), 30) or 'none'}."
    )
