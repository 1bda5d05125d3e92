"""A small synthetic cohort: drawn stroma, and on every other slide a patch crowded with large nuclei."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely
import tifffile

WIDTH, HEIGHT, MPP, GLASS = 3072, 2048, 0.5, 244
HAEMATOXYLIN, EOSIN = (0.65, 0.70, 0.29), (0.07, 0.99, 0.11)  # optical density in red, green and blue


def drawn_case(number: int) -> tuple[shapely.Polygon | None, dict[str, Any], Callable[[], np.ndarray]]:
    """Return a slide's lesion if it has one, its row of labels, and a function that draws it."""
    rng = np.random.default_rng(number)
    centre = rng.uniform(0.35, 0.65, 2) * (WIDTH, HEIGHT)
    lesion = shapely.Point(centre).buffer(rng.uniform(380, 560)) if number % 2 else None
    months = round(float(np.random.default_rng([number, 1]).weibull(3) * (15 if lesion else 55)), 1)
    outcome = {"label": "lesion" if lesion else "normal", "months": min(months, 60), "event": int(months < 60)}
    row = {"slide_id": f"demo-{number:02}", "case_id": f"patient-{number:02}", **outcome}
    return lesion, row, lambda: _draw(rng, lesion)


def write_slide(path: Path, pixels: np.ndarray) -> None:
    header = f"Aperio Image Library v12\n|AppMag = 20|MPP = {MPP}"
    tifffile.imwrite(path, pixels, tile=(256, 256), compression="jpeg", description=header, metadata=None)


def _draw(rng: np.random.Generator, lesion: shapely.Polygon | None) -> np.ndarray:
    def noise(across: int, down: int) -> np.ndarray:
        coarse = rng.standard_normal((HEIGHT // down, WIDTH // across), np.float32)
        return cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)

    ys, xs = np.ogrid[-1 : 1 : HEIGHT * 1j, -1 : 1 : WIDTH * 1j]
    tissue = np.hypot(xs, ys) + 0.04 * noise(384, 384) < 0.88
    eosin = (0.5 + 0.12 * noise(24, 5) + 0.07 * noise(64, 64)).clip(0.05) * rng.uniform(0.9, 1.1)
    nuclei = np.zeros((HEIGHT, WIDTH), np.uint8)
    points = rng.random((20_000, 2)) * (WIDTH, HEIGHT)
    crowded = shapely.contains_xy(lesion or shapely.Polygon(), *points.T)
    for number, (x, y) in enumerate(points.astype(int).tolist()):
        if crowded[number] or number % 5 == 0:
            axes = rng.integers(7, 13, 2) if crowded[number] else rng.integers((5, 2), (10, 4))
            cv2.ellipse(nuclei, (x, y), axes.tolist(), rng.normal(0, 25), 0, 360, int(rng.integers(150, 255)), -1)
    haematoxylin = 0.1 + cv2.GaussianBlur(nuclei, (5, 5), 0) / np.float32(160) * (1 + 0.15 * noise(3, 3))
    amounts = cv2.merge([(haematoxylin * tissue).astype(np.float32), (eosin * tissue).astype(np.float32)])
    density = cv2.transform(amounts, np.array([HAEMATOXYLIN, EOSIN]).T)
    return (GLASS * np.exp(-density)).astype(np.uint8)
