"""Resolution arithmetic. Nothing here reads a file."""

import math
from dataclasses import dataclass
from typing import Literal

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.settings import SlideSettings

FINEST_MPP, COARSEST_MPP = 0.1, 2.5
TOLERANCE = 0.05
LONGEST_PIXELS, LONGEST_MILLIMETRES = 1_000_000, 200
REMEDY = "Give the true microns per pixel with --slide-mpp, or in a manifest's mpp column."


@dataclass(frozen=True)
class Resolution:
    mpp: float
    origin: Literal["file", "objective", "override", "fallback"]
    warning: str | None = None


def resolve_mpp(stated: tuple[float, float] | None, objective: float | None, settings: SlideSettings) -> Resolution:
    """Choose a slide's microns per pixel: the override, the file's, the objective's, then the fallback."""
    if override := settings.slide_mpp:
        disputed = stated and _plausible(stated[0]) and abs(stated[0] / override - 1) > TOLERANCE
        warning = f"the file states {stated[0]:.4g} µm/px; using {override:g} as told" if stated and disputed else None
        return Resolution(override, "override", warning)
    if stated:
        if not _plausible(stated[0]):
            raise SlideError(
                f"the file states {stated[0]:.5g} µm/px, outside the {FINEST_MPP} to {COARSEST_MPP} "
                f"of scanners. {REMEDY}"
            )
        if abs(stated[1] / stated[0] - 1) > TOLERANCE:
            raise SlideError(f"the file states pixels of {stated[0]:.4g} × {stated[1]:.4g} µm, not square. {REMEDY}")
        return Resolution(stated[0], "file")
    if objective:
        mpp = 10 / objective
        if not _plausible(mpp):
            raise SlideError(f"the file states no resolution, and an objective power of {objective:g}. {REMEDY}")
        return Resolution(mpp, "objective", f"no resolution in the file; {mpp:.3g} µm/px assumed from ×{objective:g}")
    if fallback := settings.fallback_mpp:
        return Resolution(fallback, "fallback", f"no resolution in the file; using the fallback, {fallback:g} µm/px")
    raise SlideError(
        "the file states neither a resolution nor an objective power. Give its microns per pixel with "
        "--fallback-mpp (for files that have none) or --slide-mpp (for every file)."
    )


def check_size(width: int, height: int, mpp: float | None = None) -> None:
    """Refuse a size that no glass slide has, before anything is allocated for it."""
    longest = max(width, height)
    if longest > LONGEST_PIXELS or min(width, height) < 1:
        raise SlideError(
            f"the file declares a size of {width} × {height} pixels; the limit is {LONGEST_PIXELS:,} a side. "
            "Its header is probably damaged: export or copy the slide again."
        )
    if mpp and longest * mpp > LONGEST_MILLIMETRES * 1000:
        raise SlideError(
            f"a size of {width} × {height} pixels at {mpp:.4g} µm/px is {longest * mpp / 1000:.0f} mm; "
            f"the limit is {LONGEST_MILLIMETRES} mm. {REMEDY}"
        )


def footprint(tile_size: int, mpp: float, slide_mpp: float) -> int:
    """Return a tile's side in level-0 pixels, snapped to `tile_size` times a power of two when within 5%."""
    exact = tile_size * mpp / slide_mpp
    snapped = tile_size * 2.0 ** round(math.log2(exact / tile_size))
    return max(1, round(snapped if abs(exact / snapped - 1) <= TOLERANCE else exact))


def _plausible(mpp: float) -> bool:
    return FINEST_MPP <= mpp <= COARSEST_MPP
