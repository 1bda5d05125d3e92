"""Reading square tiles of one footprint, no larger than they need to be."""

from typing import Literal

import numpy as np

from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.reading.plane import LARGEST_REDUCTION, Plane, Region, coarsest_level
from wsi_pipeline.stages.slides.slide import Slide

ENCODER_SIDE = 224


def open_tile_plane(slide: Slide, footprint: int, tile_size: int, read: Literal["exact", "fast"]) -> Plane:
    """Choose the level and the reduction for tiles on a grid of `footprint` level-0 pixels.

    Exact reading keeps twice the encoder's input, and trusts a scanner's own level only at twice that again,
    because its compression shows in the features. Fast reading takes whatever still fills the input.
    """
    if read == "exact":
        side = max(tile_size, 2 * ENCODER_SIDE)
        level = coarsest_level(slide, footprint / (2 * side))
    else:
        side = max(tile_size // 2, ENCODER_SIDE)
        level = coarsest_level(slide, footprint / side)
    span, reduction = round(footprint / slide.levels[level].downsample), 1
    while reduction < LARGEST_REDUCTION and span % (2 * reduction) == 0 and span >= 2 * reduction * side:
        reduction *= 2
    return open_plane(slide, level, reduction)


def tile_side(plane: Plane, footprint: int) -> int:
    return round(footprint / plane.downsample)


def tile_region(plane: Plane, x: int, y: int, footprint: int) -> Region:
    """Return, in the plane's pixels, the square whose top-left corner is (x, y) in level-0 pixels."""
    side = tile_side(plane, footprint)
    return round(x / plane.downsample), round(y / plane.downsample), side, side


def read_tile(plane: Plane, x: int, y: int, footprint: int) -> np.ndarray:
    return plane.read(*tile_region(plane, x, y, footprint))
