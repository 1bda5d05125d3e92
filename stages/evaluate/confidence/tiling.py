"""How wide the tiles of imported bags are. Their files often say too little for a model to tell by other means."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from wsi_pipeline.stages.common.errors import UsageError

ALIKE = 1.25  # The resolutions that scanners call ×20 differ by less.


@dataclass(frozen=True)
class Tiling:
    """The median side of a cohort's tiles, in microns and in level-0 pixels, where known."""

    microns: float | None = None
    pixels: float | None = None

    @classmethod
    def of(cls, slides: Iterable[tuple[int | None, float | None]]) -> "Tiling":
        """Take each slide's footprint and resolution."""
        known = [(side, mpp) for side, mpp in slides if side]
        microns = [side * mpp for side, mpp in known if mpp]
        pixels = [side for side, _ in known]
        return cls(median(microns) if microns else None, median(pixels) if pixels else None)


def differ(a: float, b: float) -> bool:
    """Tell whether two widths are further apart than scanners account for."""
    return max(a / b, b / a) > ALIKE


def check_tiling(trained: Tiling, given: Tiling, trust_pixels: bool) -> str | None:
    """Refuse tiles of another width than a model's. Return a warning if nobody can tell.

    With `trust_pixels`, the user vouches that tiles of another width in pixels are as wide in microns.
    """
    if trained.microns and given.microns:
        if differ(trained.microns, given.microns):
            raise UsageError(
                f"These tiles are {given.microns:.0f} µm wide, and the model's were {trained.microns:.0f} µm. "
                "Make the features with the model's tiling, or correct --slide-mpp in `import` if it was wrong."
            )
        return None
    remedy = "Import both cohorts with their coordinates and --slide-mpp to have the tiling checked."
    if trained.pixels and given.pixels and differ(trained.pixels, given.pixels) and not trust_pixels:
        raise UsageError(
            f"These tiles are {given.pixels:.0f} pixels wide, and the model's were {trained.pixels:.0f}. {remedy} "
            "If you know that the scans' resolutions differ as much, add --set same_tile_width=true."
        )
    return f"The tiles' width in microns is unknown, so it may differ from the model's. {remedy}"
