"""How wide the tiles of imported bags are. Their files often say too little for a model to tell by other means."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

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
        microns, pixels = [side * mpp for side, mpp in known if mpp], [side for side, _ in known]
        return cls(median(microns) if microns else None, median(pixels) if pixels else None)


def differ(a: float, b: float) -> bool:
    return max(a / b, b / a) > ALIKE


def tiling_doubt(trained: Tiling, given: Tiling) -> str | None:
    """Say how new tiles differ from a model's, or that nobody can tell."""
    if trained.microns and given.microns:
        found = f"These tiles are {given.microns:.0f} µm wide, and the model's were {trained.microns:.0f} µm."
        return f"{found} Do not trust the predictions." if differ(trained.microns, given.microns) else None
    remedy = "Import both cohorts with their coordinates and --slide-mpp to have the tiling checked."
    if trained.pixels and given.pixels and differ(trained.pixels, given.pixels):
        found = f"These tiles are {given.pixels:.0f} pixels wide, and the model's were {trained.pixels:.0f}."
        return f"{found} That is right only if the scans' resolutions differ as much. {remedy}"
    return f"The tiles' width in microns is unknown, so it may differ from the model's. {remedy}"
