"""A low-power picture of the scanned area, made in bounded memory whatever the pyramid."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.codecs import shrink
from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.reading.plane import LARGEST_REDUCTION, coarsest_level
from wsi_pipeline.stages.slides.slide import DamagedPixels, Slide

LONGEST_SIDE = 4096
# A small slide is read more finely than asked, until its picture has this side or this resolution.
COMFORTABLE_SIDE = 768
FINEST_MPP = 2.0
# The picture is read in blocks, and a damaged block in ever smaller ones. Both are in the level's pixels.
BLOCK = 2048
SMALLEST_BLOCK = 128
MOST_DAMAGE = 0.25


@dataclass(frozen=True)
class Overview:
    """A picture of a slide, in which a pixel lies at `origin` + its position × `downsample` in level 0.

    `damaged` is the share of it that could not be decoded.
    """

    pixels: np.ndarray
    origin: tuple[float, float]
    downsample: float
    damaged: float = 0.0


def read_overview(
    slide: Slide, slide_mpp: float, mpp: float, threads: int = 1, alive: Callable[[], None] = lambda: None
) -> Overview:
    """Read a slide's scanned area at low power.

    Args:
        slide: an open slide.
        slide_mpp: its microns per pixel.
        mpp: about the microns per pixel that the picture should have.
        threads: how many blocks are read at once.
        alive: called as blocks come in.
    """
    longest = max(slide.bounds[2:])
    coarsest_for_its_size = max(longest / COMFORTABLE_SIDE, FINEST_MPP / slide_mpp)
    downsample = max(min(mpp / slide_mpp, coarsest_for_its_size), longest / LONGEST_SIDE, 1)
    # A damaged tile of a coarse level hides much tissue that finer levels still have.
    for level in range(coarsest_level(slide, downsample), -1, -1):
        scale = slide.levels[level].downsample
        halvings = max(round(math.log2(downsample / scale)), math.ceil(math.log2(longest / LONGEST_SIDE / scale)), 0)
        overview = _assemble(slide, level, 2**halvings, threads, alive)
        if not overview.damaged:
            break
    if overview.damaged > MOST_DAMAGE:
        raise SlideError(f"{overview.damaged:.0%} of it cannot be decoded: the file is damaged. Copy or scan it again.")
    return overview


def _assemble(slide: Slide, level: int, factor: int, threads: int, alive: Callable[[], None]) -> Overview:
    """Read the scanned area from one level, `factor` times smaller."""
    downsample = slide.levels[level].downsample * factor
    x, y, width, height = slide.bounds
    left = int(x / downsample)
    top = int(y / downsample)
    # Rounding down leaves out a sliver, rather than adding a rim of background that is not the glass's colour.
    columns = max(1, int((x + width) / downsample) - left)
    rows = max(1, int((y + height) / downsample) - top)
    pixels = slide.blank(columns, rows)
    damaged = np.zeros((rows, columns), np.uint8)
    plane = open_plane(slide, level, min(factor, LARGEST_REDUCTION))
    rest = factor // plane.reduction  # what the plane leaves to be shrunk

    def fill(row: int, column: int, side: int) -> None:
        window = np.s_[row : row + side, column : column + side]
        block_height, block_width = damaged[window].shape
        if not block_height or not block_width:
            return
        try:
            block = plane.read((left + column) * rest, (top + row) * rest, block_width * rest, block_height * rest)
            pixels[window] = shrink(block, rest)
        except DamagedPixels:
            if level > 0 or side == 1 or side * factor <= SMALLEST_BLOCK:
                damaged[window] = 1
            else:
                for down, across in product((0, side // 2), repeat=2):
                    fill(row + down, column + across, side // 2)

    side = max(1, BLOCK // factor)
    corners = product(range(0, rows, side), range(0, columns, side))
    with ThreadPoolExecutor(threads) as pool:
        for _ in pool.map(lambda corner: fill(corner[0], corner[1], side), corners):
            alive()

    share = float(damaged.mean())
    if level == 0 and 0 < share <= MOST_DAMAGE:
        # Damage inside tissue stays tissue, so that its tiles are counted when extraction drops them.
        pixels = np.asarray(cv2.inpaint(pixels, damaged, 2, cv2.INPAINT_TELEA), np.uint8)
    return Overview(pixels, origin=(left * downsample, top * downsample), downsample=downsample, damaged=share)
