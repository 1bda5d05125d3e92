"""The slides that a call was given."""

import os
from collections.abc import Iterable, Sequence

from wsi_pipeline.records.config import PathLike
from wsi_pipeline.runner.console import warn
from wsi_pipeline.stages.slides.finding import SlideFile, slide_files

Slides = PathLike | Iterable[PathLike]


def listed(slides: Slides) -> list[PathLike]:
    return [slides] if isinstance(slides, str | os.PathLike) else list(slides)


def find_slides(sources: Sequence[PathLike]) -> list[SlideFile]:
    return slide_files(sources, warn)


def shard_of(slides: list[SlideFile], shard: str | None) -> list[SlideFile]:
    """Deal the slides out in order of id, which every job of an array agrees on."""
    index, count = map(int, (shard or "0/1").split("/"))
    return slides[index::count]
