"""What makes a slide the same slide: its bytes and the resolution that it was given, never its path or date."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.find.finding import SlideFile
from wsi_pipeline.stages.slides.find.sampling import sample_files
from wsi_pipeline.stages.slides.remote.location import Remote

THREADS = 8  # On a network file system each read is mostly waiting.


class SlideChanged(SlideError):
    """A file was copied or replaced while it was being read."""


@dataclass(frozen=True)
class KnownSlide:
    """A slide's file with its hashes, or else with the `problem` that kept it from being read.

    `fingerprint` covers the slide's bytes, and `source` also the resolution that a manifest gives it.
    """

    file: SlideFile
    size: int = 0
    fingerprint: str = ""
    source: str = ""
    problem: str | None = None

    @property
    def id(self) -> str:
        return self.file.id

    def confirm(self) -> None:
        """Raise an error if the file is no longer the one that was identified. Call it before storing a result."""
        now = identify(self.file)
        if now.problem and isinstance(self.file.path, Remote):  # An outage is no change, so the progress is kept.
            raise SlideError(now.problem)
        if now != self:
            raise SlideChanged("its file changed while it was read. Run the command again.")


def identify_all(slides: list[SlideFile]) -> list[KnownSlide]:
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(identify, slides))


def identify(slide: SlideFile) -> KnownSlide:
    try:
        size, sampled = fingerprint(slide)
    except OSError as error:
        problem = f"cannot read {error.filename or slide.path}: {error.strerror}. Check the path and its permissions."
        return KnownSlide(slide, problem=problem)
    except SlideError as error:
        return KnownSlide(slide, problem=str(error))
    return KnownSlide(slide, size=size, fingerprint=sampled, source=digest(sampled, slide.mpp))


def fingerprint(slide: SlideFile) -> tuple[int, str]:
    """Return the size of all of a slide's files, and a hash of their sizes and of samples of their bytes."""
    samples = sample_files(slide)
    return sum(size for size, _ in samples), digest(samples)
