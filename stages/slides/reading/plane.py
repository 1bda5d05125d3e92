"""A plane: one level of a slide's pyramid, seen at a reduced scale."""

import mmap
from collections.abc import Iterable

import numpy as np

from wsi_pipeline.stages.slides.formats.codecs import shrink
from wsi_pipeline.stages.slides.slide import Region, Slide

LARGEST_REDUCTION = 8  # JPEG decodes at no less than an eighth


class Plane:
    """A level with `reduction` × `reduction` pixels averaged into one, through the slide's general reader.

    It can be used for as long as the slide is open. Each of its pixels spans `downsample` pixels of level 0.
    """

    def __init__(self, slide: Slide, level: int, reduction: int) -> None:
        self.slide = slide
        self.level = level
        self.reduction = reduction
        self.downsample = slide.levels[level].downsample * reduction
        self.method = slide.reader

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        """Return RGB [height, width, 3], all in the plane's own pixels, or raise DamagedPixels."""
        region = (value * self.reduction for value in (x, y, width, height))
        return shrink(self.slide.read(self.level, *region), self.reduction)

    def prefetch(self, regions: Iterable[Region]) -> None:
        """Give notice of reads, so that a remote slide can fetch them together."""

    def share_through(self, memory: mmap.mmap, token: bytes) -> None:
        """Keep decoded tiles where other processes that open this plane with the same token find them, if it can."""


def coarsest_level(slide: Slide, downsample: float) -> int:
    """Return the smallest level that is no coarser than `downsample`, allowing for rounded level sizes."""
    fine_enough = (number for number, level in enumerate(slide.levels) if level.downsample <= downsample * 1.01)
    return max(fine_enough, default=0)
