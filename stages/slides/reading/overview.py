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

LONGEST_SIDE, COMFORTABLE_SIDE, FINEST_MPP = 4096, 768, 2.0
BLOCK, SMALLEST_BLOCK = 2048, 128  # level pixels
MOST_DAMAGE = 0.25


@dataclass(frozen=True)
class Overview:
    """Level-0 position = `origin` + pixel × `downsample`."""

    pixels: np.ndarray
    origin: tuple[float, float]
    downsample: float
    damaged: float = 0.0


def read_overview(
    slide: Slide, slide_mpp: float, mpp: float, threads: int = 1, alive: Callable[[], None] = lambda: None
) -> Overview:
    """Read the slide's bounds at about `mpp`, calling `alive` as blocks come in."""
    longest = max(slide.bounds[2:])
    small_slide = max(longest / COMFORTABLE_SIDE, FINEST_MPP / slide_mpp)
    downsample = max(min(mpp / slide_mpp, small_slide), longest / LONGEST_SIDE, 1)
    # A damaged tile of a coarse level hides much tissue that finer levels still have.
    for level in range(coarsest_level(slide, downsample), -1, -1):
        scale = slide.levels[level].downsample
        factor = 2 ** max(round(math.log2(downsample / scale)), math.ceil(math.log2(longest / LONGEST_SIDE / scale)), 0)
        overview = _assemble(slide, level, factor, threads, alive)
        if not overview.damaged:
            break
    if overview.damaged > MOST_DAMAGE:
        raise SlideError(f"{overview.damaged:.0%} of it cannot be decoded: the file is damaged. Copy or scan it again.")
    return overview


def _assemble(slide: Slide, level: int, factor: int, threads: int, alive: Callable[[], None]) -> Overview:
    downsample = slide.levels[level].downsample * factor
    x, y, width, height = slide.bounds
    left, top = int(x / downsample), int(y / downsample)
    # Rounding down leaves out a sliver, rather than adding a rim of background that is not the glass's colour.
    columns, rows = max(1, int((x + width) / downsample) - left), max(1, int((y + height) / downsample) - top)
    pixels, damaged = slide.blank(columns, rows), np.zeros((rows, columns), np.uint8)

    with open_plane(slide, level, min(factor, LARGEST_REDUCTION)) as plane, ThreadPoolExecutor(threads) as pool:
        by = factor // plane.reduction

        def fill(row: int, column: int, side: int) -> None:
            window = np.s_[row : row + side, column : column + side]
            h, w = damaged[window].shape
            if not (h and w):
                return
            try:
                pixels[window] = shrink(plane.read((left + column) * by, (top + row) * by, w * by, h * by), by)
            except DamagedPixels:
                if side == 1 or side * factor <= SMALLEST_BLOCK or level:
                    damaged[window] = 1
                else:
                    for down, across in product((0, side // 2), repeat=2):
                        fill(row + down, column + across, side // 2)

        side = max(1, BLOCK // factor)
        corners = product(range(0, rows, side), range(0, columns, side))
        for _ in pool.map(lambda corner: fill(corner[0], corner[1], side), corners):
            alive()

    share = float(damaged.mean())
    if 0 < share <= MOST_DAMAGE and not level:
        # Damage inside tissue stays tissue, so that its tiles are counted when extraction drops them.
        pixels = np.asarray(cv2.inpaint(pixels, damaged, 2, cv2.INPAINT_TELEA), np.uint8)
    return Overview(pixels, (left * downsample, top * downsample), downsample, share)
