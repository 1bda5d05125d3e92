"""Tell tissue from glass and artefacts in a slide's overview."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.segment.absorbance import Absorbance, measure_absorbance
from wsi_pipeline.stages.segment.filters import Filters, Mask, connected_to
from wsi_pipeline.stages.segment.ink import WIDEST_STROKE
from wsi_pipeline.stages.segment.marks import find_marks
from wsi_pipeline.stages.segment.settings import SegmentSettings

# Grain is judged between cells, not within them, so finer overviews are reduced to this.
FINEST_MPP = 8.0
# Bounds time and memory.
MOST_PIXELS = 2_000_000
# Of 255. Compression leaves fill a little above zero.
BLACK_FILL = 2
DARK_FIELD = "the background is black, as in a fluorescence or dark-field scan"


@dataclass(frozen=True)
class TissueMask:
    """The tissue of one overview, with the reasons why a person should look at it."""

    mask: Mask
    artefact_fraction: float = 0.0  # of all that is not glass, the share dropped as ink, print or coverslip edge
    warnings: tuple[str, ...] = ()


def find_tissue(overview: NDArray[np.uint8], mpp: float, settings: SegmentSettings) -> TissueMask:
    """Find the tissue in an RGB overview [H, W, 3] of `mpp` microns a pixel."""
    height, width = overview.shape[:2]
    shrink = max(1, FINEST_MPP / mpp, (height * width / MOST_PIXELS) ** 0.5)
    size = (max(1, round(width / shrink)), max(1, round(height / shrink)))
    picture = np.asarray(cv2.resize(overview, size, interpolation=cv2.INTER_AREA), np.uint8)
    filters = Filters(mpp * shrink)
    fill = _black_fill(picture, filters)
    picture[fill] = 255
    dark_field = _is_dark_field(picture)

    def full_size(mask: Mask) -> Mask:
        return cv2.resize(mask.view(np.uint8) * 255, (width, height), interpolation=cv2.INTER_LINEAR) > 127

    if settings.method == "all":
        return TissueMask(full_size(~fill), warnings=(DARK_FIELD,) if dark_field else ())
    if dark_field:
        raise SlideError(f"{DARK_FIELD}; leave this slide out, since only brightfield scans are supported")

    light = measure_absorbance(picture, filters)
    visible = light.peak > 0.15
    if settings.remove_artefacts:
        ink = find_marks(picture, light, filters)
        tissue = _stained(light, ink, filters)
    else:
        ink = np.zeros_like(visible)
        tissue = _stained(light, ink, filters) | visible
    tissue = filters.fill_holes(tissue, settings.min_hole_mm2) & ~ink & ~fill
    if ink.any():
        # A sliver along a stroke is the ink's own faded rim.
        tissue &= filters.wider_than(tissue, 150) | ~filters.grow(ink, 120)
    tissue = filters.larger_than(tissue, settings.min_piece_mm2)

    dropped = int((ink & visible).sum())
    artefact_fraction = dropped / max(1, dropped + int(tissue.sum()))
    return TissueMask(full_size(tissue), artefact_fraction, _doubts(light, tissue, ink, artefact_fraction, filters))


def _black_fill(picture: NDArray[np.uint8], filters: Filters) -> Mask:
    """Mark the pure black that a converter leaves where nothing was scanned. Even opaque ink lets some light by."""
    black = cv2.inRange(picture, np.zeros(3), np.full(3, BLACK_FILL, float)) > 0
    if not black.any():
        return black
    # A stroke may be as black, but it is narrow and has round ends, where fill is broad or made of rectangles.
    broad = cv2.distanceTransform(black.view(np.uint8), cv2.DIST_L2, 3) * filters.mpp > WIDEST_STROKE / 2
    broad[[0, -1]] = broad[:, [0, -1]] = True
    fill = filters.grow(connected_to(black, broad) | filters.rectangles(black), 2 * filters.mpp)
    # The background of a fluorescence scan is black too, but then the rest is not bright in every channel.
    rest = picture[~fill]
    return fill if len(rest) and (rest.min(axis=1) > 80).mean() > 0.5 else np.zeros_like(black)


def _is_dark_field(picture: NDArray[np.uint8]) -> bool:
    """Say whether light is the exception in this picture. Pure white may be a fill, and counts neither way."""
    red, green, blue = cv2.split(picture)
    darkest, brightest = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    # A fluorescent dye lights one or two channels and leaves the third black.
    unlit = ((brightest < 45) | (darkest < 15)).sum()
    scanned = darkest < 255
    lit = (scanned & (darkest > 120)).sum()
    return bool(unlit > max(0.5 * scanned.sum(), 0.3 * scanned.size) and lit < 0.05 * scanned.sum())


def _stained(light: Absorbance, ink: Mask, filters: Filters) -> Mask:
    """Mark what has both a stain's colour and tissue's grain, or a great deal of either."""
    magenta = light.magenta * ~ink
    deep = magenta > 0.05 + 0.1 * light.peak
    # Fat is empty cells, whose walls give a trace of colour and grain. The cap keeps a speck from tinting its window.
    pale = (filters.mean(np.minimum(magenta - 0.04 * light.floor, 0.025), 100) > 0.005) & (magenta > 0.002)
    pale &= filters.mean(light.grain > 0.002, 100) > 0.3
    # Blue beside brown averages to grey, so other stains are judged by their colour pixel by pixel.
    colour = filters.mean((light.peak - light.floor) * ~ink, 50)
    other = (colour > 0.012 + 0.2 * filters.mean(light.peak, 50)) & (light.grain > 0.004) & (light.peak > 0.03)
    # Silver, melanin and an even mixture of brown and blue are grey, but unlike a crack they are broad.
    mixture = (light.peak > 0.03) & (colour > 0.006 + 0.05 * light.peak) & (light.grain > 0.004)
    grey = (light.peak > 0.1) & (light.grain > 0.004 + 0.03 * light.peak)
    grey = filters.wider_than((mixture | grey | other) & ~filters.grow(ink, 100), 300)
    stained = filters.bridge((pale | deep | other | grey) & ~ink, 120)
    # Dust and dried mountant are as faint as fat, but come in specks.
    clear = filters.larger_than((deep | (grey & (light.peak > 0.2)) | (other & (colour > 0.04))) & ~ink, 0.003)
    return connected_to(stained, clear) | filters.larger_than(stained, 0.5)


def _doubts(light: Absorbance, tissue: Mask, ink: Mask, artefact_share: float, filters: Filters) -> tuple[str, ...]:
    """List the reasons to look at the preview."""
    doubts = []
    if artefact_share > 0.05:
        doubts.append(
            f"{artefact_share:.0%} of what is on the glass was dropped as ink or other marks; "
            "if that is tissue, use --set segment.remove_artefacts=false"
        )
    missed = ~(tissue | ink) & (light.peak > 0.08) & (light.grain > 0.004)
    if filters.larger_than(missed, 0.1).sum() > 0.2 * tissue.sum():
        doubts.append("much of what is on the glass has no stain's colour and was left out")
    if tissue.any() and np.percentile(light.peak[tissue], 90) < 0.25:
        doubts.append("the stain is very faint, so some tissue may have been missed")
    if not light.glass_seen:
        doubts.append("no clear glass is visible, so its colour was assumed")
    return tuple(doubts)
