"""How much light each pixel absorbs beyond what the glass does, and how finely that varies."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_pipeline.stages.segment.filters import Filters, Plane

# Stands in when a picture shows no glass. Scanners set their white between about 235 and 255.
USUAL_GLASS = (243.0, 243.0, 243.0)
# Added before the logarithm, so that noise in nearly black pixels does not pass for structure.
DARK_LEVEL = 4
LOG_OF_LEVEL = np.log(np.arange(256, dtype=np.float32) + DARK_LEVEL)
GLASS_BLOCK = 4


@dataclass(frozen=True)
class Absorbance:
    """Optical densities (natural logarithm, zero on glass), lightly smoothed. Those of stacked layers add up."""

    red: Plane
    green: Plane
    blue: Plane
    peak: Plane  # the greatest of the three
    floor: Plane  # the least of the three: the grey part of the colour
    magenta: Plane  # green less the mean of red and blue: positive for both H&E dyes, zero for anything grey
    grain: Plane  # pixel-to-pixel variation that is neither an edge, a line nor the glass's noise
    glass: tuple[float, ...]  # its colour in the picture
    glass_seen: bool


def measure_absorbance(picture: NDArray[np.uint8], filters: Filters) -> Absorbance:
    """Measure an RGB picture against its own glass."""
    logs = [np.asarray(cv2.LUT(channel, LOG_OF_LEVEL), np.float32) for channel in cv2.split(picture)]
    grain = _grain(np.divide(logs[0] + logs[1] + logs[2], 3, dtype=np.float32), filters.side(70))
    glass = _find_glass(picture, grain)
    colour, noise = glass or (USUAL_GLASS, 0.0)
    red, green, blue = (
        np.float32(np.log(level + DARK_LEVEL)) - filters.mean(log, 24) for level, log in zip(colour, logs, strict=True)
    )
    peak, floor = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    grain = np.maximum(grain - np.float32(1.5 * noise), 0)
    return Absorbance(red, green, blue, peak, floor, green - (red + blue) / 2, grain, colour, glass is not None)


def _grain(values: Plane, side: int) -> Plane:
    """Mean curvature in the smoothest of four directions, since edges and scratches are smooth along themselves."""
    grain = np.full_like(values, np.inf)
    for row, column in ((0, 0), (0, 1), (0, 2), (1, 0)):
        kernel = np.zeros((3, 3), np.float32)
        kernel[1, 1], kernel[row, column], kernel[2 - row, 2 - column] = 1, -0.5, -0.5
        np.minimum(grain, cv2.blur(np.abs(cv2.filter2D(values, -1, kernel)), (side, side)), out=grain)
    return grain


def _find_glass(picture: NDArray[np.uint8], grain: Plane) -> tuple[tuple[float, ...], float] | None:
    """Return the colour and the grain of the glass: what is bright, nearly colourless and flat."""
    # Averaging blocks quietens a sensor's noise far more than it does tissue.
    size = [max(1, side // GLASS_BLOCK) for side in picture.shape[1::-1]]
    blocks = cv2.resize(picture.astype(np.float32), size, interpolation=cv2.INTER_AREA)
    noise = cv2.resize(grain, size, interpolation=cv2.INTER_AREA)
    red, green, blue = cv2.split(blocks)
    darkest, brightest = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    mottle = _grain(np.log((red + green + blue) / 3 + DARK_LEVEL), 5)
    flat = (darkest > 140) & (darkest > 0.8 * brightest) & (mottle < np.minimum(0.002 + 0.25 * noise, 0.008))
    # Pale tissue has flat spots by chance, but they do not join up as glass does.
    glass = cv2.erode(flat.view(np.uint8), np.ones((5, 5), np.uint8)) > 0
    if glass.mean() < 0.005:
        return None
    # Scanners fill what they skip with white, which says nothing about the glass around the tissue.
    scanned = darkest < 254.5
    if (glass & scanned).sum() > 0.03 * scanned.sum():
        glass &= scanned
    glass &= mottle <= np.median(mottle[glass])
    return tuple(np.median(blocks[glass], axis=0).tolist()), float(np.median(noise[glass]))
