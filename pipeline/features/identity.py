"""What makes a slide the same slide: its bytes and what the user says about it, never its path or date."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from wsi_pipeline.runner.records import digest
from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.segment.region_files import check_region_folders, region_keys
from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.slides.find.finding import SlideFile
from wsi_pipeline.stages.slides.formats.sampling import is_more_than_its_first_image, sample_files
from wsi_pipeline.stages.slides.remote.location import Remote

EVERY_SCENE = "-all"
"""Ends the fingerprint of a file whose first image is not the whole slide. Results of that image alone lack it."""


@dataclass(frozen=True)
class KnownSlide:
    """`fingerprint` covers the slide's bytes; `source` also covers its own resolution and regions."""

    file: SlideFile
    size: int = 0
    fingerprint: str = ""
    source: str = ""
    problem: str | None = None

    @property
    def id(self) -> str:
        return self.file.id

    def confirm(self, settings: SegmentSettings) -> None:
        """Refuse to store what was read, if the file was being copied or replaced meanwhile."""
        now = identify(self.file, settings)
        if now.problem and isinstance(self.file.path, Remote):  # An outage is no change: the progress is kept.
            raise SlideError(now.problem)
        if now != self:
            raise SlideChanged("its file or its regions changed while they were read. Run the command again.")


class SlideChanged(SlideError):
    pass


def identify_all(slides: list[SlideFile], settings: SegmentSettings, share: list[SlideFile]) -> list[KnownSlide]:
    """Identify this job's share of the slides."""
    check_region_folders([slide.id for slide in slides], settings)
    with ThreadPoolExecutor(8) as pool:  # On a network file system each read is mostly waiting.
        return list(pool.map(lambda slide: identify(slide, settings), share))


def identify(slide: SlideFile, settings: SegmentSettings) -> KnownSlide:
    try:
        size, sampled = fingerprint(slide)
        return KnownSlide(slide, size, sampled, source(sampled, slide, settings))
    except OSError as error:
        problem = f"cannot read {error.filename or slide.path}: {error.strerror}. Check the path and its permissions."
        return KnownSlide(slide, problem=problem)
    except SlideError as error:
        return KnownSlide(slide, problem=str(error))


def source(sampled: str, slide: SlideFile, settings: SegmentSettings) -> str:
    return digest(sampled, slide.mpp, region_keys(slide, settings))


def fingerprint(slide: SlideFile) -> tuple[int, str]:
    """Return the size of all of a slide's files, and a key of their sizes and sampled bytes."""
    samples = sample_files(slide)
    return sum(size for size, _ in samples), digest(samples) + EVERY_SCENE * is_more_than_its_first_image(slide)
