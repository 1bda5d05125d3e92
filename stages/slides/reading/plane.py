"""One pyramid level, seen at a reduced scale."""

import mmap
from collections.abc import Iterable
from typing import Self

import numpy as np

from wsi_pipeline.stages.slides.formats.codecs import shrink
from wsi_pipeline.stages.slides.slide import Slide

LARGEST_REDUCTION = 8  # JPEG decodes at no less than an eighth

Region = tuple[int, int, int, int]
"""x, y, width and height."""


class Plane:
    """A level with `reduction` × `reduction` pixels averaged into one, through the slide's general reader."""

    def __init__(self, slide: Slide, level: int, reduction: int) -> None:
        self.slide, self.level, self.reduction = slide, level, reduction
        self.downsample = slide.levels[level].downsample * reduction

    @property
    def method(self) -> str:
        return self.slide.reader

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        """Return RGB [height, width, 3], all in the plane's own pixels, or raise DamagedPixels."""
        by = self.reduction
        return shrink(self.slide.read(self.level, x * by, y * by, width * by, height * by), by)

    def expect(self, regions: Iterable[Region]) -> None:
        """Give notice of reads, so that a remote slide can fetch them together."""

    def share_through(self, memory: mmap.mmap, token: bytes) -> None:
        """Keep decoded tiles where other processes that open this plane with the same token find them, if it can."""

    def close(self) -> None:
        """Release what the plane holds. The slide stays open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def coarsest_level(slide: Slide, downsample: float) -> int:
    """Return the smallest level that is no coarser than `downsample`, allowing for rounded level sizes."""
    return max((i for i, level in enumerate(slide.levels) if level.downsample <= downsample * 1.01), default=0)
