"""Searching folders and patterns for slides. Whatever is passed over, and could be or hold one, is named."""

import fnmatch
import glob
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from wsi_pipeline.stages.common.errors import listing
from wsi_pipeline.stages.slides.find import names
from wsi_pipeline.stages.slides.find.names import ends, slide_id
from wsi_pipeline.stages.slides.find.zarr_files import MARKS, may_be_a_slide
from wsi_pipeline.stages.slides.remote.location import Location, Remote, absolute, ancestors, children
from wsi_pipeline.stages.slides.remote.retrying import Unreachable

SMALLEST_SLIDE = 16 << 10  # bytes
TOOLS_FOLDERS = (".git", ".locks", ".venv", ".cache", ".ipynb_checkpoints", ".snakemake", "__MACOSX", "__pycache__")
UNSUPPORTED = "as no reader supports the format; convert to OME-TIFF"

Entry = tuple[Location, bool]
"""A location, and whether it is a folder."""


class Search:
    """`is_result` knows the files that wsi-pipeline wrote itself, some of which look like slides."""

    def __init__(self, is_result: Callable[[Location], bool]) -> None:
        self._is_result = is_result
        self._skipped: dict[str, set[Location]] = defaultdict(set)

    def skip(self, path: Location, why: str) -> None:
        self._skipped[why].add(path)

    def notices(self, taken: set[Location]) -> Iterator[str]:
        """Name what was passed over, unless it was also given by name."""
        used = taken | {folder for path in taken for folder in ancestors(path)}
        for why, paths in sorted(self._skipped.items()):
            if left := sorted(path.name for path in paths if absolute(path) not in used):
                yield f"Skipped, {why}: {listing(left, 20)}"

    def slides_among(self, entries: list[Entry]) -> list[Location]:
        """Pictures count only where there are no other slides: beside those, they are thumbnails and labels."""
        found = list(dict.fromkeys(path for entry in entries for path in self._candidates(*entry)))
        files = {slide_id(path) for path in found if ends(path, names.SLIDE_FILES)}
        indexes = tuple(str(path)[:-4] for path in found if ends(path, (".vms", ".vmu")))
        only_pictures, slides = all(ends(path, names.PICTURES) for path in found), []
        for path in found:
            if ends(path, names.PICTURES) and not only_pictures:
                if not str(path).startswith(indexes):
                    self.skip(path, "as pictures beside slides; to use them, give them by name or as '*.png'")
            elif ends(path, names.ZARR) and slide_id(path) in files:
                self.skip(path, "as a slide file has the same id")
            else:
                slides.append(path)
        return slides

    def _candidates(self, path: Location, is_folder: bool) -> Iterator[Location]:
        if is_folder:
            yield from self._in_folder(path)
        elif path.name.startswith("."):
            if ends(path, names.SLIDE_FILES) and not path.name.startswith("._"):  # macOS's twins hold no pixels
                self.skip(path, "as hidden; to use them, give them by name")
        elif ends(path, names.SLIDE_FILES):
            yield path
        elif ends(path, names.NEVER_SLIDES) or self._is_result(path):
            return
        elif ends(path, names.PICTURES):
            yield path
        elif ends(path, names.UNSUPPORTED):
            self.skip(path, UNSUPPORTED)
        elif ends(path, names.ARCHIVES):
            self.skip(path, "as archives; unpack any that hold slides")
        elif _could_be_a_slide(path):
            self.skip(path, "as the extension is not a slide's; give any slide by name, or name DICOM files .dcm")

    def _in_folder(self, folder: Location) -> Iterator[Location]:
        try:
            entries = [] if ends(folder, names.ZARR) else children(folder)
        except (OSError, Unreachable) as error:
            return self.skip(folder, f"as it cannot be listed ({getattr(error, 'strerror', None) or error})")
        if ends(folder, names.ZARR) or any(path.name in MARKS for path, _ in entries):
            if self._is_result(folder):
                return None
            if may_be_a_slide(folder):
                yield folder
            else:
                self.skip(folder, "as Zarr folders that are not OME-Zarr")
            entries = [(path, False) for path, is_folder in entries if not is_folder and ends(path, names.SLIDE_FILES)]
        mirax = {path.stem for path, _ in entries if ends(path, (".mrxs",))}
        for path, is_folder in entries:
            if not is_folder:
                if path.name.lower() == "slidedat.ini" and not (folder.parent / f"{folder.name}.mrxs").exists():
                    self.skip(folder, "as MIRAX data with no .mrxs file beside it")
                yield from self._candidates(path, False)
            elif path.name in TOOLS_FOLDERS or path.name in mirax:
                continue
            elif path.name.startswith("."):
                if not self._is_result(path):
                    self.skip(path, "as hidden; to use them, give them by name")
            elif isinstance(path, Path) and path.is_symlink() and not ends(path, names.ZARR):
                self.skip(path, "as links to folders; to use them, give them by name")
            else:
                yield from self._in_folder(path)
        return None


def matches(pattern: Location) -> list[Entry]:
    """Return what a pattern matches, but for the insides of Zarr folders."""
    if isinstance(pattern, Path):
        found = [Path(match) for match in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207 (may be absolute)
        entries: list[Entry] = [(path, path.is_dir()) for path in sorted(found)]
    else:
        parts: list[str] = []
        while glob.has_magic(str(pattern).split("/", 3)[-1]) and pattern != pattern.parent:
            pattern, parts = pattern.parent, [pattern.name, *parts]
        entries = list(_remote_matches(pattern, parts)) if parts else []
    return [entry for entry in entries if not any(ends(folder, names.ZARR) for folder in ancestors(entry[0]))]


def _remote_matches(folder: Location, parts: list[str]) -> Iterator[Entry]:
    first, *rest = parts
    if first == "**":
        yield from _remote_matches(folder, rest) if rest else [(folder, True)]
    for path, is_folder in children(folder):
        if path.name.startswith(".") or not fnmatch.fnmatchcase(path.name, first):
            continue
        if deeper := parts if first == "**" and rest else rest:
            yield from _remote_matches(path, deeper) if is_folder and not ends(path, names.ZARR) else ()
        elif first != "**":
            yield path, is_folder


def _could_be_a_slide(path: Location) -> bool:
    """A download that is under way keeps its extension inside its name. A broken link may have led to anything."""
    if isinstance(path, Remote) or any(extension in path.name.lower() for extension in names.SLIDE_FILES):
        return True
    with suppress(OSError):
        return path.stat().st_size >= SMALLEST_SLIDE
    return True
