"""The 63 thumbnails with pathologists' pen marks: their two halves, and what stands in for labels.

They are from MSKCC-Computational-Pathology/PenAnnotationExtractor (MIT), whose authors made the masks.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

PEN_MPP = 20.0
# These had been studied as hard cases before the slides were split, so they could not be held out.
KNOWN_FAILURES = ("00085", "00117", "00131", "00147", "00175", "00187")
DEVELOPMENT_SLIDES = 32


@dataclass(frozen=True)
class PenSlide:
    """A thumbnail with its labels. There is no mask of the ink: clearly green, blue or very dark pixels stand in."""

    pixels: NDArray[np.uint8]
    circled_tissue: NDArray[np.bool_]
    circled: NDArray[np.bool_]  # the published mask, which includes some glass
    ink: NDArray[np.bool_]
    mpp: float = PEN_MPP


def halves(data: Path) -> dict[str, list[str]]:
    """Split the slides by a hash of their names."""
    names = [path.stem for path in (data / "pen").glob("*.jpg")]
    names.sort(key=lambda name: (name not in KNOWN_FAILURES, hashlib.sha256(name.encode()).hexdigest()))
    return {"development": sorted(names[:DEVELOPMENT_SLIDES]), "held out": sorted(names[DEVELOPMENT_SLIDES:])}


def load_pen_slide(data: Path, name: str) -> PenSlide:
    pixels, mask = (np.array(Image.open(data / "pen" / f"{name}.{end}").convert("RGB")) for end in ("jpg", "mask.png"))
    red, green, blue = np.moveaxis(pixels.astype(int), 2, 0)
    ink = (green > red + 25) | ((blue > red + 60) & (green > red)) | (pixels.max(axis=2) < 80)
    circled = (mask[..., 0] > 127) & (mask[..., 1] < 128)
    circled_tissue = circled & ~ink & (pixels.min(axis=2) < 215)
    return PenSlide(pixels, circled_tissue, circled, ink)
