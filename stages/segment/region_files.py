"""Which file holds a slide's regions."""

from collections.abc import Sequence
from pathlib import Path

from wsi_pipeline.stages.errors import UsageError
from wsi_pipeline.stages.segment.settings import SegmentSettings


def region_files(slide: str, settings: SegmentSettings) -> tuple[Path | None, Path | None]:
    """Return the files of the regions to include and to exclude."""
    return _region_file(settings.include, slide), _region_file(settings.exclude, slide)


def check_region_folders(slides: Sequence[str], settings: SegmentSettings) -> None:
    for flag, folder in (("--include", settings.include), ("--exclude", settings.exclude)):
        if folder and not any(_region_file(folder, slide) for slide in slides):
            raise UsageError(f"{flag} {folder} has no regions for these slides, such as {slides[0]}.geojson.")


def _region_file(folder: Path | None, slide: str) -> Path | None:
    return path.absolute() if folder and (path := folder / f"{slide}.geojson").is_file() else None
