"""Searching folders for slides. Whatever is passed over, and could be or hold a slide, is named with the reason."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from wsi_pipeline.stages.common.errors import listing
from wsi_pipeline.stages.slides.find import names
from wsi_pipeline.stages.slides.find.names import has_extension, is_zarr, slide_id
from wsi_pipeline.stages.slides.find.zarr_files import METADATA_FILES, ZarrFolder
from wsi_pipeline.stages.slides.remote.location import Entry, Location, Remote, absolute, ancestors, children
from wsi_pipeline.stages.slides.remote.retrying import Unreachable

SMALLEST_SLIDE = 16 << 10  # bytes
TOOLS_FOLDERS = (".git", ".locks", ".venv", ".cache", ".ipynb_checkpoints", ".snakemake", "__MACOSX", "__pycache__")

_SLIDE_EXTENSION = "|".join(map(re.escape, names.SLIDE_FILES))
# rsync writes to .NAME.XXXXXX, the AWS client to NAME.8 hex digits, and AzCopy to .azDownload-ID-NAME.
COPY_IN_PROGRESS = re.compile(
    rf"\..+({_SLIDE_EXTENSION})\.\w{{6}}|.+({_SLIDE_EXTENSION})\.[0-9a-f]{{8}}|\.azDownload-.+", re.IGNORECASE
)


class Skipped(StrEnum):
    """Why a file or folder is passed over, and what to do about it."""

    UNSUPPORTED = "as no reader supports the format; convert to OME-TIFF"
    UNFINISHED = "as unfinished downloads or copies; let them finish, or fetch them again"
    IN_THE_CLOUD = "as placeholders of files that are only in iCloud; download them"
    BROKEN_LINK = "as links that lead nowhere; mount their disk, or fetch what they point to"
    SHORTCUT = "as shortcuts; give what they point to"
    ARCHIVE = "as archives; unpack any that hold slides"
    HIDDEN = "as hidden; to use them, give them by name"
    LINKED_FOLDER = "as links to folders; to use them, give them by name"
    PICTURE = "as pictures beside slides; to use them, give them by name or as '*.png'"
    OTHER_PICTURE = "as pictures in a format that no reader supports; convert to PNG or TIFF"
    SAME_ID = "as a slide file has the same id"
    OTHER_ZARR = "as Zarr folders that are not OME-Zarr, or are still being copied"
    MIRAX_DATA = "as MIRAX data with no .mrxs file beside it"
    DICOM = "as DICOM files that are not named .dcm; rename them"
    EXTENSION = "as the extension is not a slide's; give any slide by name"


class Search:
    """One call's search for slides, which remembers what it has passed over.

    Args:
        is_result: tells the files that wsi-pipeline wrote itself, some of which look like slides.
    """

    def __init__(self, is_result: Callable[[Location], bool]) -> None:
        self._is_result = is_result
        self._skipped: dict[str, set[Location]] = defaultdict(set)

    def skip(self, path: Location, why: str) -> None:
        self._skipped[why].add(path)

    def notices(self, taken: set[Location]) -> Iterator[str]:
        """Yield a line for each reason, naming what was passed over and not also given by name."""
        one_of_each_folder = {path.parent: path for path in taken}.values()
        used = taken | {folder for path in one_of_each_folder for folder in ancestors(path)}
        for why, paths in sorted(self._skipped.items()):
            unused = sorted(path.name for path in paths if absolute(path) not in used)
            if unused:
                yield f"Skipped, {why}: {listing(unused)}"

    def slides_among(self, entries: list[Entry]) -> list[Location]:
        """Return the slides among these files, and in these folders.

        Pictures count only where there are no other slides: beside those, they are thumbnails and labels.
        """
        found = list(dict.fromkeys(path for entry in entries for path in self._candidates(entry)))
        only_pictures = all(has_extension(path, names.PICTURES) for path in found)
        file_ids = {slide_id(path) for path in found if has_extension(path, names.SLIDE_FILES)}
        # A Hamamatsu index keeps its pixels in JPEG files whose names start like its own.
        hamamatsu = tuple(
            str(path).removesuffix(path.suffix) for path in found if has_extension(path, (".vms", ".vmu"))
        )
        slides = []
        for path in found:
            if has_extension(path, names.PICTURES) and not only_pictures:
                if not str(path).startswith(hamamatsu):
                    self.skip(path, Skipped.PICTURE)
            elif is_zarr(path) and slide_id(path) in file_ids:
                self.skip(path, Skipped.SAME_ID)
            else:
                slides.append(path)
        return slides

    def _candidates(self, entry: Entry) -> Iterator[Location]:
        path = entry.path
        if entry.is_folder:
            yield from self._in_folder(path)
        elif path.name.startswith("."):
            self._skip_hidden_file(path)
        elif has_extension(path, names.SLIDE_FILES):
            yield path
        elif has_extension(path, names.NEVER_SLIDES) or self._is_result(path):
            return
        elif has_extension(path, names.PICTURES):
            yield path
        elif why := _why_not_a_slide(path):
            self.skip(path, why)

    def _skip_hidden_file(self, path: Location) -> None:
        if path.name.startswith("._"):  # macOS keeps a file's attributes in these
            return
        if has_extension(path, ".icloud") and _names_a_slide(path):
            self.skip(path, Skipped.IN_THE_CLOUD)
        elif _is_unfinished(path) and _names_a_slide(path):
            self.skip(path, Skipped.UNFINISHED)
        elif has_extension(path, names.SLIDE_FILES):
            self.skip(path, Skipped.HIDDEN)

    def _in_folder(self, folder: Location) -> Iterator[Location]:
        if has_extension(folder, ".download"):  # Safari keeps an unfinished file in such a folder.
            self.skip(folder, Skipped.UNFINISHED)
            return
        try:
            entries = [] if is_zarr(folder) else children(folder)
        except (OSError, Unreachable) as error:
            self.skip(folder, f"as it cannot be listed ({getattr(error, 'strerror', None) or error})")
            return
        if is_zarr(folder) or any(entry.path.name in METADATA_FILES for entry in entries):
            if self._is_result(folder):
                return
            if ZarrFolder(folder).may_be_a_slide():
                yield folder
            else:
                self.skip(folder, Skipped.OTHER_ZARR)
            entries = [
                entry for entry in entries if not entry.is_folder and has_extension(entry.path, names.SLIDE_FILES)
            ]
        mirax_folders = {entry.path.stem for entry in entries if has_extension(entry.path, ".mrxs")}
        for entry in entries:
            path = entry.path
            if not entry.is_folder:
                if path.name.lower() == "slidedat.ini" and not (folder.parent / f"{folder.name}.mrxs").exists():
                    self.skip(folder, Skipped.MIRAX_DATA)
                yield from self._candidates(entry)
            elif path.name in TOOLS_FOLDERS or path.name in mirax_folders:
                continue
            elif path.name.startswith("."):
                if not self._is_result(path):
                    self.skip(path, Skipped.HIDDEN)
            elif isinstance(path, Path) and path.is_symlink() and not is_zarr(path):
                self.skip(path, Skipped.LINKED_FOLDER)
            else:
                yield from self._in_folder(path)


def _why_not_a_slide(path: Location) -> Skipped | None:
    """Return why a file without a slide's extension is passed over, or None if it is too small to mention."""
    if isinstance(path, Path) and path.is_symlink() and not path.exists():
        return Skipped.BROKEN_LINK
    if has_extension(path, names.UNSUPPORTED):
        return Skipped.UNSUPPORTED
    if has_extension(path, names.ARCHIVES):
        return Skipped.ARCHIVE
    if has_extension(path, (".lnk", ".url", ".webloc")):
        return Skipped.SHORTCUT
    if not _names_a_slide(path) and _is_tiny(path):
        return None
    if _is_unfinished(path):
        return Skipped.UNFINISHED
    if has_extension(path, (".bmp", ".gif", ".webp", ".heic", ".avif", ".jxl", ".psd")):
        return Skipped.OTHER_PICTURE
    return Skipped.DICOM if _holds_dicom(path) else Skipped.EXTENSION


def _is_unfinished(path: Location) -> bool:
    return has_extension(path, names.UNFINISHED) or bool(COPY_IN_PROGRESS.fullmatch(path.name))


def _names_a_slide(path: Location) -> bool:
    """Tell whether a slide's extension stands anywhere in the name, as in `a.svs.part`."""
    return any(extension in path.name.lower() for extension in names.SLIDE_FILES)


def _is_tiny(path: Location) -> bool:
    with suppress(OSError):
        return isinstance(path, Path) and path.stat().st_size < SMALLEST_SLIDE
    return False


def _holds_dicom(path: Location) -> bool:
    if isinstance(path, Remote):  # A look inside would cost a request for each file.
        return not path.suffix or path.suffix[1:].isdigit()
    with suppress(OSError), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
    return False
