"""Synthetic slides for the demo: drawn stroma, and on every other slide a lesion crowded with large nuclei."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely
import tifffile

WIDTH = 3072
HEIGHT = 2048
MPP = 0.5
GLASS = 244
FOLLOW_UP_MONTHS = 60
# Each stain's optical density in red, green and blue.
HAEMATOXYLIN = (0.65, 0.70, 0.29)
EOSIN = (0.07, 0.99, 0.11)


class DrawnCase(NamedTuple):
    """A made-up patient: the lesion on their slide if any, their row of labels, and a function that draws the slide."""

    lesion: shapely.Polygon | None
    row: dict[str, Any]
    draw: Callable[[], np.ndarray]


def drawn_case(number: int) -> DrawnCase:
    """Return the case with this number, which is also its seed."""
    rng = np.random.default_rng(number)
    centre = rng.uniform(0.35, 0.65, 2) * (WIDTH, HEIGHT)
    lesion = shapely.Point(centre).buffer(rng.uniform(380, 560)) if number % 2 else None
    months = round(float(np.random.default_rng([number, 1]).weibull(3) * (15 if lesion else 55)), 1)
    row = {
        "slide_id": f"demo-{number:02}",
        "case_id": f"patient-{number:02}",
        "label": "lesion" if lesion else "normal",
        "months": min(months, FOLLOW_UP_MONTHS),
        "event": int(months < FOLLOW_UP_MONTHS),
    }
    return DrawnCase(lesion, row, lambda: _draw(rng, lesion))


def write_slide(path: Path, pixels: np.ndarray) -> None:
    """Write RGB pixels as an Aperio slide at ×20."""
    header = f"Aperio Image Library v12\n|AppMag = 20|MPP = {MPP}"
    tifffile.imwrite(path, pixels, tile=(256, 256), compression="jpeg", description=header, metadata=None)


def _draw(rng: np.random.Generator, lesion: shapely.Polygon | None) -> np.ndarray:
    def noise(across: int, down: int) -> np.ndarray:
        coarse = rng.standard_normal((HEIGHT // down, WIDTH // across), np.float32)
        return cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)

    ys, xs = np.ogrid[-1 : 1 : HEIGHT * 1j, -1 : 1 : WIDTH * 1j]
    tissue = np.hypot(xs, ys) + 0.04 * noise(384, 384) < 0.88
    eosin = (0.5 + 0.12 * noise(24, 5) + 0.07 * noise(64, 64)).clip(0.05) * rng.uniform(0.9, 1.1)
    nuclei = _draw_nuclei(rng, lesion)
    haematoxylin = 0.1 + cv2.GaussianBlur(nuclei, (5, 5), 0) / np.float32(160) * (1 + 0.15 * noise(3, 3))
    amounts = cv2.merge([(haematoxylin * tissue).astype(np.float32), (eosin * tissue).astype(np.float32)])
    density = cv2.transform(amounts, np.array([HAEMATOXYLIN, EOSIN]).T)
    return (GLASS * np.exp(-density)).astype(np.uint8)


def _draw_nuclei(rng: np.random.Generator, lesion: shapely.Polygon | None) -> np.ndarray:
    """Return a grey picture of nuclei: round and crowded in the lesion, slim and a fifth as many elsewhere."""
    nuclei = np.zeros((HEIGHT, WIDTH), np.uint8)
    points = rng.random((20_000, 2)) * (WIDTH, HEIGHT)
    in_lesion = shapely.contains_xy(lesion or shapely.Polygon(), *points.T)
    for number, centre in enumerate(points.astype(int).tolist()):
        if in_lesion[number] or number % 5 == 0:
            axes = rng.integers(7, 13, 2) if in_lesion[number] else rng.integers((5, 2), (10, 4))
            angle = rng.normal(0, 25)
            darkness = int(rng.integers(150, 255))
            cv2.ellipse(nuclei, centre, axes.tolist(), angle, 0, 360, darkness, thickness=cv2.FILLED)
    return nuclei
