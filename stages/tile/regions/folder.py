"""A folder with one region file for each slide.

A file that is passed over in silence would leave a fold in the training data. So whatever seems to be meant for a slide
is either read or refused by name, and the rest is listed as unused.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import shapely
from shapely import MultiPolygon

from wsi_pipeline.stages.common.errors import SlideError, UsageError, listing
from wsi_pipeline.stages.slides.find.names import PICTURES, SLIDE_FILES, ZARR, has_extension
from wsi_pipeline.stages.tile.regions.reading import read_annotations, read_region_file
from wsi_pipeline.stages.tile.regions.region import class_names

REGION_SUFFIXES = (".geojson", ".json", ".xml")
# ImageScope saves its XML beside the slide, so a folder of regions may hold the slides too.
SLIDE_SUFFIXES = SLIDE_FILES + ZARR
TIFF_SUFFIXES = (".tif", ".tiff")
REGION_CONTENT = re.compile(rb'"Feature|"coordinates"|<(ASAP_)?Annotations')


@dataclass(frozen=True)
class RegionFolder:
    """The region files of some slides.

    Attributes:
        path: The folder.
        classes: If there are any, only regions of these classes count.
        files: The file of each slide that has one.
        unused: The names of the files that were not read, since they are the regions of none of the slides.
    """

    path: Path
    classes: frozenset[str]
    files: dict[str, Path]
    unused: list[str]

    @classmethod
    def open(
        cls,
        path: Path,
        slides: Collection[str],
        classes: Collection[str] = (),
        flag: str = "--exclude",
        allow_empty: bool = False,
    ) -> Self:
        """Find each slide's file. Raise a UsageError if something that was drawn would go unread.

        Args:
            path: The folder.
            slides: The ids of all slides that are known, so that one's file is not taken for another's, misnamed.
            classes: If any are given, only regions of these classes count. Each must occur in the folder.
            flag: The flag that named the folder, for messages.
            allow_empty: Whether the folder may have a file for none of the slides.
        """
        where = f"{flag} {path}"
        entries = _list(path)
        by_slide, strangers = _sort_by_slide(entries, set(slides))
        files = _choose_files(by_slide, where)
        _refuse_near_misses(strangers, set(slides) - files.keys(), where)
        if slides and not files and not allow_empty:
            example = min(slides)
            held = f" It holds {listing([entry.name for entry in entries], 3)}." if entries else ""
            raise UsageError(f"{where} has no regions for these slides, such as {example}.geojson or .xml.{held}")
        _refuse_unknown_classes(class_names(*classes), [entry for entry in entries if _is_readable(entry)], path, flag)

        # A TIFF with a slide's very name is either that slide or a mask of it.
        tiffs = [entry for slide in by_slide.keys() - files.keys() for entry in by_slide[slide] if _is_tiff(entry)]
        unused = [entry for entry in strangers if not has_extension(entry, SLIDE_SUFFIXES) or _is_tiff(entry)]
        return cls(path, class_names(*classes), files, sorted(entry.name for entry in unused + tiffs))

    def key(self, slide: str) -> str | None:
        """Return a hash that changes whenever the slide's regions may have, or None if it has no file."""
        if slide not in self.files:
            return None
        try:
            content = self.files[slide].read_bytes()
        except OSError as error:
            raise SlideError(f"cannot read the regions in {self.files[slide]}: {error.strerror}") from error
        return hashlib.sha256(content + repr(sorted(self.classes)).encode()).hexdigest()

    def read(self, slide: str, bounds: tuple[int, int, int, int] | None = None) -> MultiPolygon | None:
        """Return a slide's regions in level-0 pixels, or None if it has no file.

        Args:
            slide: The slide's id.
            bounds: The x, y, width and height of its scanned area, if they are known.
        """
        if slide not in self.files:
            return None
        file = self.files[slide]
        if bounds is None:
            return read_region_file(file, classes=self.classes)
        x, y, width, height = bounds
        regions = read_region_file(file, origin=(x, y), classes=self.classes)
        scanned = shapely.box(x, y, x + width, y + height)
        if regions.intersection(scanned).area < 0.1 * min(regions.area, scanned.area):
            raise SlideError(
                f"the regions in {file} lie outside the scanned area; draw them on this scan, in its level-0 pixels"
            )
        return regions


def _list(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise UsageError(f"Cannot list the regions in {folder}: {error.strerror}. Give a folder of files.") from error


def _sort_by_slide(entries: list[Path], slides: set[str]) -> tuple[dict[str, list[Path]], list[Path]]:
    """Return the entries that are named after each slide, and those that are named after none."""
    by_slide = defaultdict(list)
    strangers = []
    for entry in entries:
        owner = next((name for name in (entry.stem, _bare_name(entry), entry.name) if name in slides), None)
        if owner is None:
            strangers.append(entry)
        else:
            by_slide[owner].append(entry)
    return by_slide, strangers


def _bare_name(entry: Path) -> str:
    """Return `a` for a.xml, a.svs.geojson and a.ome.tif."""
    for name in (entry.name, entry.stem):
        suffixes = [suffix for suffix in SLIDE_SUFFIXES + PICTURES if name.lower().endswith(suffix)]
        if suffixes:
            return name[: -max(map(len, suffixes))]
    return entry.stem


def _choose_files(by_slide: dict[str, list[Path]], where: str) -> dict[str, Path]:
    """Return each slide's region file. Refuse a second one, and files in formats that cannot be read."""
    files = {}
    unreadable = []
    rivals = []
    for slide, entries in by_slide.items():
        readable = [entry for entry in entries if _is_readable(entry)]
        if len(readable) > 1:
            # Our own outlines have a record beside them, which is JSON too.
            readable = [file for file in readable if _holds_regions(file)] or readable
        if len(readable) > 1:
            rivals += readable
        if readable:
            files[slide] = readable[0]
        unreadable += [entry for entry in entries if _is_other_format(entry, has_regions=bool(readable))]
    if unreadable:
        raise UsageError(
            f"{where} has files that cannot be read as regions: {listing([entry.name for entry in unreadable])}. "
            "Convert them to GeoJSON, or to the XML of ImageScope or ASAP, and move them out of the folder."
        )
    if rivals:
        names = listing([file.name for file in rivals])
        raise UsageError(f"{where} has several files for one slide: {names}. Keep one there.")
    return files


def _is_other_format(entry: Path, has_regions: bool) -> bool:
    """Say whether something with a slide's name may be its regions, in a form that we cannot read."""
    if _is_readable(entry) or has_extension(entry, SLIDE_SUFFIXES):
        return False
    if entry.with_name(f"{entry.name}.mrxs").exists():  # The slide's own pixels.
        return False
    if has_extension(entry, PICTURES):  # Beside regions it is a preview or the slide. Alone it may be a mask.
        return not has_regions
    return True


def _refuse_near_misses(strangers: list[Path], without_file: set[str], where: str) -> None:
    """Refuse files whose name is nearly that of a slide which has no file: a_tumour.xml or A.xml for slide `a`."""
    by_name = {slide.casefold(): slide for slide in without_file}
    # TCGA's ids end in a dot and a UUID, which people often leave off.
    by_name = {name.partition(".")[0]: slide for name, slide in by_name.items() if _ends_in_uuid(name)} | by_name
    misses = {}
    for entry in strangers:
        if has_extension(entry, SLIDE_SUFFIXES) and not _is_tiff(entry):
            continue
        name = entry.name.casefold()
        starts = [name[: separator.start()] for separator in re.finditer(r"[\W_]|$", name)]
        near = [by_name[start] for start in starts if start in by_name]
        if near:
            misses[entry.name] = near[-1]
    if misses:
        slide = next(iter(misses.values()))
        raise UsageError(
            f"{where} has files that seem meant for a slide, but would not be read: {listing(list(misses), 3)}. "
            f"A slide's regions must be GeoJSON or XML with its very name, such as {slide}.geojson. "
            "Rename these files, or move them out of the folder."
        )


def _refuse_unknown_classes(classes: frozenset[str], files: Iterable[Path], folder: Path, flag: str) -> None:
    """Refuse a class that no file has. Mistyped, it would exclude nothing, and nobody would notice."""
    seen: set[str] = set()
    for file in files:
        if classes <= seen:
            return
        try:
            seen.update(name for region in read_annotations(file) for name in region.classes)
        except SlideError:
            continue  # Its slide fails later, alone.
    if not classes <= seen:
        raise UsageError(
            f"{flag}-classes: no region in {folder} has the class {listing(sorted(classes - seen))}. "
            f"Its classes are: {listing(sorted(seen), 30) or 'none'}. Cells and other detections are not regions."
        )


def _ends_in_uuid(name: str) -> bool:
    return re.search(r"\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", name) is not None


def _is_tiff(entry: Path) -> bool:
    return has_extension(entry, TIFF_SUFFIXES)


def _is_readable(entry: Path) -> bool:
    return has_extension(entry, REGION_SUFFIXES) and not entry.is_dir()


def _holds_regions(file: Path) -> bool:
    return has_extension(file, (".geojson",)) or REGION_CONTENT.search(file.read_bytes()) is not None
