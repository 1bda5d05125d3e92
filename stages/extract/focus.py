"""How sharp a tile is, from the pixels that were read for its features.

Defocus takes the finest detail first. So a tile's focus is the strength of its detail of 2 to 4 µm, over that of its
detail of 4 to 12 µm. As a ratio it does not depend on the depth of the stain. It is taken only in the blocks that show
the most structure, such as the walls of fat cells or the nuclei in stroma, so that emptiness is not taken for blur.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from wsi_pipeline.stages.slides.reading.readers import ReaderPool, TileSource

BLOCK = 16  # pixels
SHARE_OF_BLOCKS = 3 / 16  # A tile may be only a fifth tissue.
FEWEST_BLOCKS = 6
RANK = 0.4  # A little below the median, so that one sharp line, such as a seam or a hair, does not decide.
# The energy that a sensor and JPEG give to blank glass, in squared grey levels, and how far structure stands above it.
LEAST_NOISE = 0.3
MOST_NOISE = 2.0
ABOVE_NOISE = 3
READ_AT_ONCE = 8


def measuring_side(tile_microns: float, source: TileSource) -> int:
    """Return the pixels across a tile at which its focus is measured.

    That is one to a micron. It is fewer if the tile was read more coarsely, or if a pixel would then span less than
    two of the scanner's, at which scale no scan is sharp.
    """
    return max(BLOCK, min(round(tile_microns), source.footprint // 2, source.side))


def tile_focus(pixels: np.ndarray, side: int) -> float:
    """Return the focus of an RGB tile, measured at `side` pixels across. Sharp tissue has 0.7 to 1.3."""
    green = cv2.extractChannel(pixels, 1)  # Both haematoxylin and eosin absorb it.
    picture = _without_padding(cv2.resize(green, (side, side), interpolation=cv2.INTER_AREA)).astype(np.float32)
    smooth = cv2.GaussianBlur(picture, (3, 3), 0)
    fine = _energy_by_block(picture, smooth)
    coarse = _energy_by_block(smooth, cv2.GaussianBlur(smooth, (7, 7), 0))

    noise = min(max(1.5 * np.sort(fine)[len(fine) // 10], LEAST_NOISE), MOST_NOISE)
    with_structure = int(np.count_nonzero(coarse > ABOVE_NOISE * noise))
    count = max(min(with_structure, round(SHARE_OF_BLOCKS * len(coarse))), FEWEST_BLOCKS)
    richest = np.argsort(coarse)[-count:]
    ratios = np.sort((fine[richest] - noise) / (coarse[richest] + 1e-6))
    return max(float(ratios[int(RANK * len(ratios))]), 0) ** 0.5


def read_focus(
    readers: ReaderPool, source: TileSource, coords: np.ndarray, side: int, cores: int
) -> Iterator[list[float]]:
    """Read tiles for their focus alone, and yield it a few tiles at a time, in order. A damaged tile has NaN."""

    def measure(corners: Sequence[Sequence[int]]) -> list[float]:
        with readers.tiles(source, corners) as (pixels, damaged):
            return [np.nan if index in damaged else tile_focus(tile, side) for index, tile in enumerate(pixels)]

    cv2.setNumThreads(1)
    pieces = [coords[start : start + READ_AT_ONCE].tolist() for start in range(0, len(coords), READ_AT_ONCE)]
    with ThreadPoolExecutor(cores) as lanes:
        yield from lanes.map(measure, pieces)


def _without_padding(picture: np.ndarray) -> np.ndarray:
    """Cut off what lies beyond the right or the bottom of the slide, whose border would pass for sharp detail."""
    padding = picture[-1, -1]
    if picture[0, -1] != padding and picture[-1, 0] != padding:
        return picture
    is_scanned = picture != padding
    height = np.flatnonzero(is_scanned.any(axis=1)).max(initial=0)
    width = np.flatnonzero(is_scanned.any(axis=0)).max(initial=0)
    return picture[: max(height, BLOCK), : max(width, BLOCK)]


def _energy_by_block(picture: np.ndarray, smoother: np.ndarray) -> np.ndarray:
    """Return the mean square, in each block, of the detail that smoothing took away. Every other row is enough."""
    down, across = np.array(picture.shape) // BLOCK
    detail = picture[::2] - smoother[::2]
    return cv2.resize(detail * detail, (across, down), interpolation=cv2.INTER_AREA).ravel()
