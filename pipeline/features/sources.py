"""The slides that a call was given, and the record of where each slide's file was last seen."""

import os
from collections.abc import Iterable, Sequence
from functools import cache

from wsi_pipeline.features.identity import KnownSlide
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.files import read_record, write_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Record
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.stages.slides.find.finding import SlideFile, slide_files
from wsi_pipeline.stages.slides.remote.location import Location, ancestors

PATHS_FILE = "jobs/paths.json"
RESULT_FOLDERS = ("tissue", "tiles", "features", "linked", "runs", "checkpoints", "failures", "jobs", ".locks")
SIGNS_OF_AN_OUTPUT_FOLDER = (".locks", "contact-sheet.html", PATHS_FILE)

Slides = PathLike | Iterable[PathLike]


class SlidePaths(Record):
    """Where each slide was last seen, by its fingerprint. Only pictures need it: no result depends on a path."""

    paths: dict[str, str]


def listed(slides: Slides) -> list[PathLike]:
    return [slides] if isinstance(slides, str | os.PathLike) else list(slides)


def find_slides(sources: Sequence[PathLike]) -> list[SlideFile]:
    """Expand files, folders, globs and manifests. An output folder may lie among the slides, or be their folder."""

    @cache
    def is_output_folder(folder: Location) -> bool:
        return any((folder / sign).exists() for sign in SIGNS_OF_AN_OUTPUT_FOLDER)

    def is_result(path: Location) -> bool:
        return any(folder.name in RESULT_FOLDERS and is_output_folder(folder.parent) for folder in ancestors(path))

    return slide_files(sources, warn, is_result)


def shard_of(slides: list[SlideFile], shard: str | None) -> list[SlideFile]:
    """Return the slides of the shard I/N. They are dealt out in order of id, which every job of an array agrees on."""
    index, count = map(int, (shard or "0/1").split("/"))
    return slides[index::count]


def slide_paths(folder: OutputFolder) -> dict[str, str]:
    """Return where each slide was last seen, by its fingerprint."""
    record = read_record(folder.notes / PATHS_FILE, SlidePaths)
    return record.paths if record else {}


def record_paths(folder: OutputFolder, slides: Iterable[KnownSlide]) -> None:
    seen = {slide.fingerprint: str(slide.file.path) for slide in slides if not slide.problem}
    with folder.lock("notes"):
        paths = slide_paths(folder)
        if not seen.items() <= paths.items():
            write_record(folder.notes / PATHS_FILE, SlidePaths(paths=paths | seen))
