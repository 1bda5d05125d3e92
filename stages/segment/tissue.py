"""Tell tissue from glass and artefacts in a slide's overview. This puts the stage's other modules together."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.segment.absorbance import Absorbance, measure_absorbance
from wsi_pipeline.stages.segment.background import balance_light, find_black_fill, is_dark_field
from wsi_pipeline.stages.segment.filters import Filters, Mask, connected_to
from wsi_pipeline.stages.segment.ink import find_ink
from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.segment.specimen import (
    find_dye_film,
    find_scattered_cells,
    find_stained,
    find_unstained,
    has_eosin,
)

# Grain is judged between cells, not within them, so finer overviews are reduced to this.
FINEST_MPP = 8.0
# Bounds time and memory.
MOST_PIXELS = 2_000_000
# The optical density of something that is plainly darker than glass.
VISIBLE = 0.15
# Microns. With this much glass around it, a lone cell makes up a fifth of a 256 µm tile wherever in it the cell lies.
CELL_MARGIN = 130
DARK_FIELD = "the background is black, as in a fluorescence or dark-field scan"


@dataclass(frozen=True)
class TissueMask:
    """The tissue of one overview, with the reasons why a person should look at it."""

    mask: Mask
    artefact_fraction: float = 0.0  # of all that is not glass, the share dropped as ink, print or coverslip edge
    warnings: tuple[str, ...] = ()


def find_tissue(overview: NDArray[np.uint8], mpp: float, settings: SegmentSettings) -> TissueMask:
    """Find the tissue in a slide's overview.

    Args:
        overview: An RGB picture [H, W, 3]. The mask has its height and width.
        mpp: Its microns a pixel.
        settings: What to keep.
    """
    height, width = overview.shape[:2]
    shrink = max(1, FINEST_MPP / mpp, (height * width / MOST_PIXELS) ** 0.5)
    size = (max(1, round(width / shrink)), max(1, round(height / shrink)))
    picture = np.asarray(cv2.resize(overview, size, interpolation=cv2.INTER_AREA), np.uint8)
    filters = Filters(mpp * shrink)

    def full_size(mask: Mask) -> Mask:
        return cv2.resize(mask.view(np.uint8) * 255, (width, height), interpolation=cv2.INTER_LINEAR) > 127

    fill = find_black_fill(picture, filters)
    dark_field = is_dark_field(picture, fill)
    if settings.method == "all":
        return TissueMask(full_size(~fill), warnings=(DARK_FIELD,) if dark_field else ())
    if dark_field:
        raise SlideError(f"{DARK_FIELD}; leave this slide out, since only brightfield scans are supported")
    picture = balance_light(picture, fill)
    picture[fill] = 255

    light = measure_absorbance(picture, filters)
    visible = light.peak > VISIBLE
    ink = find_ink(picture, light, filters) if settings.remove_artefacts else np.zeros_like(visible)
    tissue = _find_specimen(light, ink, filters)
    if not settings.remove_artefacts:
        tissue |= visible
    tissue = filters.fill_holes(tissue, settings.min_hole_mm2) & ~ink & ~fill
    if ink.any():
        tissue = _without_rims_of_ink(tissue, ink, light, filters)
    tissue = filters.larger_than(tissue, settings.min_piece_mm2)

    dropped = int((ink & visible).sum())
    artefact_fraction = dropped / max(1, dropped + int(tissue.sum()))
    return TissueMask(full_size(tissue), artefact_fraction, _warnings(light, tissue, ink, artefact_fraction, filters))


def _find_specimen(light: Absorbance, ink: Mask, filters: Filters) -> Mask:
    if not light.glass.seen:
        # What is fainter than a stain can be told only from glass whose colour and noise are known.
        return find_stained(light, ink, filters)
    artefacts = ink | find_dye_film(light, ink, filters)
    stained = find_stained(light, artefacts, filters)
    solid = stained if has_eosin(light, stained) else stained | find_unstained(light, artefacts, stained, filters)
    cells = find_scattered_cells(light, artefacts, stained, filters)
    if not cells.any():
        return solid
    lone_cells = cells & ~filters.wider_than(solid, 2 * CELL_MARGIN)
    return filters.bridge(solid | filters.grow(lone_cells, CELL_MARGIN), 200)


def _without_rims_of_ink(tissue: Mask, ink: Mask, light: Absorbance, filters: Filters) -> Mask:
    """Drop a stroke's own faded edge: slivers along it, and smooth pieces that lie wholly beside it."""
    tissue = tissue & (filters.wider_than(tissue, 150) | ~filters.grow(ink, 120))
    grainy = filters.mean(light.grain > 0.004 + 0.02 * light.peak, 150) > 0.6
    return connected_to(tissue, grainy | ~filters.grow(ink, 500))


def _warnings(light: Absorbance, tissue: Mask, ink: Mask, artefact_share: float, filters: Filters) -> tuple[str, ...]:
    """List the reasons to look at the preview."""
    warnings = []
    if artefact_share > 0.05:
        warnings.append(
            f"{artefact_share:.0%} of what is on the glass was dropped as ink or other marks; "
            "if that is tissue, use --set segment.remove_artefacts=false"
        )
    missed = ~(tissue | ink) & (light.peak > 0.08) & (light.grain > 0.004)
    if filters.larger_than(missed, 0.1).sum() > 0.2 * tissue.sum():
        warnings.append("much of what is on the glass has no stain's colour and was left out")
    if tissue.any() and np.percentile(light.peak[tissue], 90) < 0.25:
        warnings.append("the stain is very faint or the cells are sparse, so check that the outlines follow them")
    if not light.glass.seen:
        warnings.append("no clear glass is visible, so its colour was assumed")
    return tuple(warnings)
