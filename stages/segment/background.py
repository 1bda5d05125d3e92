"""What lies behind the tissue: black where nothing was scanned, a dark field, or glass in poor light."""

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_pipeline.stages.segment.absorbance import USUAL_GLASS, darkest_and_brightest
from wsi_pipeline.stages.segment.filters import Filters, Mask, connected_to
from wsi_pipeline.stages.segment.ink_network import WIDEST_STROKE

# Levels of 255. Compression leaves black fill a little above zero.
BLACK_FILL = 2
# No scanner's glass is darker than this in any channel.
DIMMEST_GLASS = 185
# The brightest part of a picture, which stands in for its light source.
BRIGHTEST_SHARE = 0.03


def find_black_fill(picture: NDArray[np.uint8], filters: Filters) -> Mask:
    """Mark the pure black that a converter leaves where nothing was scanned. Even opaque ink lets some light by."""
    darkest, brightest = darkest_and_brightest(picture)
    black = brightest <= BLACK_FILL
    if not black.any():
        return black
    # A stroke may be as black, but it is narrow and has round ends. Fill is broad, rectangular or at the border.
    seeds = cv2.distanceTransform(black.view(np.uint8), cv2.DIST_L2, 3) > WIDEST_STROKE / 2 / filters.mpp
    seeds[[0, -1], :] = True
    seeds[:, [0, -1]] = True
    fill = filters.grow(connected_to(black, seeds) | filters.rectangles(black), 2 * filters.mpp)
    # The background of a fluorescence scan is black too, but then the rest is not bright in every channel.
    if fill.all() or (darkest[~fill] > 80).mean() <= 0.5:
        return np.zeros_like(black)
    return fill


def is_dark_field(picture: NDArray[np.uint8], fill: Mask) -> bool:
    """Say whether light is the exception in this picture. Pure white may be a fill too, and counts neither way."""
    darkest, brightest = darkest_and_brightest(picture)
    scanned = (darkest < 255) & ~fill
    # A fluorescent dye lights one or two channels and leaves the third black.
    unlit = (scanned & ((brightest < 45) | (darkest < 15))).sum()
    lit = (scanned & (darkest > 120)).sum()
    return bool(unlit > max(0.5 * scanned.sum(), 0.3 * scanned.size) and lit < 0.05 * scanned.sum())


def balance_light(picture: NDArray[np.uint8], fill: Mask) -> NDArray[np.uint8]:
    """Return the picture as a scanner would have lit it, if it was taken in dim or coloured light."""
    step = max(1, int((~fill).sum()) // 50_000)
    pixels = cv2.blur(picture, (3, 3))[~fill][::step]
    brightness = pixels.sum(axis=1)
    white = np.median(pixels[brightness >= np.quantile(brightness, 1 - BRIGHTEST_SHARE)], axis=0).clip(min=1)
    if white.min() >= DIMMEST_GLASS:
        return picture
    # A lamp's cast runs from red to blue. Where green is the weakest, that colour is a stain's and must stay.
    red, green, blue = white
    gain = USUAL_GLASS / (white.max() if green < 0.95 * min(red, blue) else white)
    return np.rint(picture * gain).clip(0, 255).astype(np.uint8)
