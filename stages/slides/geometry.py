"""Resolution arithmetic: a slide's microns per pixel, and a tile's side in its pixels. Nothing here reads a file."""

import math
from dataclasses import dataclass
from typing import Literal

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.settings import SlideSettings

FINEST_MPP = 0.1
COARSEST_MPP = 2.5
TOLERANCE = 0.05  # Resolutions that differ by less are the same.
LONGEST_PIXELS = 1_000_000
LONGEST_MILLIMETRES = 200
REMEDY = "Give the true microns per pixel with --slide-mpp, or in a manifest's mpp column."

# Units of length, as OME-XML, OME-Zarr and ImageJ write them, in lower case.
MICRONS_PER_UNIT = {
    "pm": 1e-6, "picometer": 1e-6,
    "å": 1e-4, "angstrom": 1e-4,
    "nm": 1e-3, "nanometer": 1e-3,
    "µm": 1.0, "μm": 1.0, "um": 1.0, "\\u00b5m": 1.0, "micron": 1.0, "micrometer": 1.0,
    "thou": 25.4,
    "mm": 1e3, "millimeter": 1e3,
    "cm": 1e4, "centimeter": 1e4,
    "in": 25_400.0, "inch": 25_400.0, "inches": 25_400.0,
    "dm": 1e5, "decimeter": 1e5,
    "ft": 304_800.0, "foot": 304_800.0,
    "m": 1e6, "meter": 1e6,
}  # fmt: skip


@dataclass(frozen=True)
class Resolution:
    """A slide's microns per pixel, and where that figure comes from."""

    mpp: float
    origin: Literal["file", "objective", "override", "fallback"]
    warning: str | None = None


def microns_per(unit: str | None) -> float:
    """Return a unit's length in microns, in either spelling and either number. An unknown unit has 0."""
    name = (unit or "").strip().lower().replace("metre", "meter")
    return MICRONS_PER_UNIT.get(name) or MICRONS_PER_UNIT.get(name.removesuffix("s"), 0.0)


def is_plausible(mpp: float) -> bool:
    """Tell whether a scanner could have this resolution."""
    return FINEST_MPP <= mpp <= COARSEST_MPP


def resolve_mpp(stated: tuple[float, float] | None, objective: float | None, settings: SlideSettings) -> Resolution:
    """Choose a slide's microns per pixel: the override, the file's, the objective's, and then the fallback.

    Args:
        stated: the file's microns per pixel, across and down.
        objective: the file's objective power.
        settings: the user's override and fallback.
    """
    if settings.slide_mpp:
        warning = None
        if stated and is_plausible(stated[0]) and abs(stated[0] / settings.slide_mpp - 1) > TOLERANCE:
            warning = f"the file states {stated[0]:.4g} µm/px; using {settings.slide_mpp:g} as told"
        return Resolution(settings.slide_mpp, "override", warning)
    if stated:
        across, down = stated
        if not is_plausible(across):
            raise SlideError(
                f"the file states {across:.5g} µm/px, outside the {FINEST_MPP} to {COARSEST_MPP} of scanners. {REMEDY}"
            )
        if abs(down / across - 1) > TOLERANCE:
            raise SlideError(f"the file states pixels of {across:.4g} × {down:.4g} µm, not square. {REMEDY}")
        return Resolution(across, "file")
    if objective:
        mpp = 10 / objective
        if not is_plausible(mpp):
            raise SlideError(f"the file states no resolution, and an objective power of {objective:g}. {REMEDY}")
        return Resolution(mpp, "objective", f"no resolution in the file; {mpp:.3g} µm/px assumed from ×{objective:g}")
    if settings.fallback_mpp:
        warning = f"no resolution in the file; using the fallback, {settings.fallback_mpp:g} µm/px"
        return Resolution(settings.fallback_mpp, "fallback", warning)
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
