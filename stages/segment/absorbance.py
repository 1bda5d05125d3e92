"""How much light each pixel absorbs beyond what the glass does, and how finely that varies."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_pipeline.stages.segment.filters import Filters, Plane

# Stands in when a picture shows no glass. Scanners set their white between about 235 and 255.
USUAL_GLASS = 243.0
# Added before the logarithm, so that noise in nearly black pixels does not pass for structure.
DARK_LEVEL = 4
LOG_OF_LEVEL = np.log(np.arange(256, dtype=np.float32) + DARK_LEVEL)
# Glass is looked for in blocks of this many pixels a side.
GLASS_BLOCK = 4


class Glass(NamedTuple):
    """A picture's bare glass: its RGB levels, its grain, and whether any was seen or these are assumed."""

    colour: tuple[float, ...]
    noise: float
    seen: bool


@dataclass(frozen=True)
class Absorbance:
    """A picture as optical densities: natural logarithms that are zero on glass, and add up where layers are stacked.

    All but `sharp` are lightly smoothed.
    """

    red: Plane
    green: Plane
    blue: Plane
    peak: Plane  # the greatest of the three
    floor: Plane  # the least of the three: the grey part of the colour
    magenta: Plane  # green less the mean of red and blue: positive for both H&E dyes, zero for anything grey
    sharp: Plane  # the mean of the three, pixel by pixel
    grain: Plane  # pixel-to-pixel variation that is neither an edge, a line nor the glass's noise
    glass: Glass


def measure_absorbance(picture: NDArray[np.uint8], filters: Filters) -> Absorbance:
    """Measure an RGB picture against its own glass."""
    logs = [np.asarray(cv2.LUT(channel, LOG_OF_LEVEL), np.float32) for channel in cv2.split(picture)]
    mean_log = np.divide(logs[0] + logs[1] + logs[2], 3, dtype=np.float32)
    grain = _grain(mean_log, filters.side(70))
    glass = _find_glass(picture, grain)
    glass_logs = np.log(np.array(glass.colour, np.float32) + DARK_LEVEL)
    red, green, blue = (level - filters.mean(log, 24) for level, log in zip(glass_logs, logs, strict=True))
    return Absorbance(
        red=red,
        green=green,
        blue=blue,
        peak=np.maximum(np.maximum(red, green), blue),
        floor=np.minimum(np.minimum(red, green), blue),
        magenta=green - (red + blue) / 2,
        sharp=glass_logs.mean() - mean_log,
        grain=np.maximum(grain - np.float32(1.5 * glass.noise), 0),
        glass=glass,
    )


def darkest_and_brightest(picture: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each pixel's lowest and highest channel, much faster than `min` and `max` along the last axis."""
    red, green, blue = cv2.split(picture)
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)


def _grain(values: Plane, side: int) -> Plane:
    """Return the mean curvature in the smoothest of four directions. A line or an edge is smooth along itself."""
    grain = np.full_like(values, np.inf)
    for row, column in ((0, 0), (0, 1), (0, 2), (1, 0)):
        kernel = np.zeros((3, 3), np.float32)
        kernel[1, 1] = 1
        kernel[row, column] = -0.5
        kernel[2 - row, 2 - column] = -0.5
        curvature = np.abs(cv2.filter2D(values, -1, kernel))
        np.minimum(grain, cv2.blur(curvature, (side, side)), out=grain)
    return grain


def _find_glass(picture: NDArray[np.uint8], grain: Plane) -> Glass:
    """Measure what is bright, nearly colourless and flat."""
    # Averaging blocks quietens a sensor's noise far more than it does tissue.
    size = [max(1, side // GLASS_BLOCK) for side in picture.shape[1::-1]]
    blocks = cv2.resize(picture.astype(np.float32), size, interpolation=cv2.INTER_AREA)
    noise = cv2.resize(grain, size, interpolation=cv2.INTER_AREA)
    darkest, brightest = darkest_and_brightest(blocks)
    mottle = _grain(np.log(blocks.mean(axis=2) + DARK_LEVEL), 5)
    flat = (darkest > 140) & (darkest > 0.8 * brightest) & (mottle < np.minimum(0.002 + 0.25 * noise, 0.008))
    # Pale tissue has flat spots by chance, but they do not join up as glass does.
    glass = cv2.erode(flat.view(np.uint8), np.ones((5, 5), np.uint8)) > 0
    if glass.mean() < 0.005:
        return Glass(colour=(USUAL_GLASS,) * 3, noise=0.0, seen=False)
    # Scanners fill what they skip with white, which says nothing about the glass around the tissue.
    scanned = darkest < 254.5
    if (glass & scanned).sum() > 0.03 * scanned.sum():
        glass &= scanned
    glass &= mottle <= np.median(mottle[glass])
    colour = tuple(np.median(blocks[glass], axis=0).tolist())
    return Glass(colour=colour, noise=float(np.median(noise[glass])), seen=True)
