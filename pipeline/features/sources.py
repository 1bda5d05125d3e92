"""The slides that a call was given."""

import os
from collections.abc import Iterable, Sequence
from functools import cache

from wsi_pipeline.runner.console import warn
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.stages.slides.find.finding import SlideFile, slide_files
from wsi_pipeline.stages.slides.remote.location import Location, ancestors

RESULT_FOLDERS = ("tissue", "tiles", "features", "runs", "checkpoints", "failures", "jobs", ".locks")

Slides = PathLike | Iterable[PathLike]


def listed(slides: Slides) -> list[PathLike]:
    return [slides] if isinstance(slides, str | os.PathLike) else list(slides)


def find_slides(sources: Sequence[PathLike]) -> list[SlideFile]:
    @cache
    def is_output_folder(folder: Location) -> bool:
        return any((folder / mark).exists() for mark in (".locks", "jobs/slides.json"))

    def is_result(path: Location) -> bool:
        """An output folder may lie among the slides, or be their folder."""
        return any(each.name in RESULT_FOLDERS and is_output_folder(each.parent) for each in ancestors(path))

    return slide_files(sources, warn, is_result)


def shard_of(slides: list[SlideFile], shard: str | None) -> list[SlideFile]:
    """Deal the slides out in order of id, which every job of an array agrees on."""
    index, count = map(int, (shard or "0/1").split("/"))
    return slides[index::count]
