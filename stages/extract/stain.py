"""Macenko's stain normalisation (2009), fitted once for each slide."""

from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.remote.location import Location

# Haematoxylin and eosin in the reference slide that implementations share, and its 99th percentile of each.
REFERENCE_STAINS = np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]])
REFERENCE_AMOUNTS = np.array([1.9705, 1.0308])
REFERENCE_GLASS = 240.0
LEAST_DENSITY = 0.15  # A pixel below this in any channel is glass.
LEAST_PIXELS = 1000
TILES = 32  # that a slide's stains are fitted on
PIXELS_A_TILE = 8192
OVERVIEW_MPP = 32.0
DENSITY = -np.log((np.arange(256) + 1) / REFERENCE_GLASS).astype(np.float32)


def fit_stain(pixels: np.ndarray) -> np.ndarray:
    """Return the matrix [3, 3] that takes these pixels' optical densities to the reference's."""
    density = DENSITY[pixels].astype(np.float64)
    stained = density[(density > LEAST_DENSITY).all(1)]
    if len(stained) < LEAST_PIXELS:
        raise SlideError("it has too little stain to fit --stain macenko to. Run it without, or leave it out.")
    # The plane of the two stains goes through glass, so it comes from moments about zero.
    plane = np.linalg.eigh(stained.T @ stained)[1][:, :0:-1]
    plane *= np.sign(plane[:, 0].sum())
    along, across = (stained @ plane).T
    angles = np.percentile(np.arctan2(across, along), [1, 99])
    stains = plane @ np.array([np.cos(angles), np.sin(angles)])
    unmix = np.linalg.pinv(stains[:, np.argsort(-stains[0])])  # Haematoxylin absorbs more red.
    amounts = np.percentile(density @ unmix.T, 99, axis=0)
    if np.ptp(angles) < 0.02 or amounts.min() <= 0:
        raise SlideError("it shows one stain only, and --stain macenko needs two. Run it without, or leave it out.")
    return ((REFERENCE_STAINS * REFERENCE_AMOUNTS / amounts) @ unmix).T


def restain(tiles: np.ndarray, matrix: np.ndarray) -> None:
    """Normalise uint8 RGB pixels in place."""
    import cv2

    for tile in tiles:
        light = cv2.exp(cv2.transform(cv2.LUT(tile, DENSITY), -matrix.T.astype(np.float32)))
        tile[:] = cv2.convertScaleAbs(light, alpha=REFERENCE_GLASS)


def fit_slide(
    path: Location, slide_mpp: float, footprint: int, colour: Literal["icc"] | None, alive: Callable[[], None]
) -> np.ndarray:
    """Fit on tiles that the slide alone decides, so that a tile's features do not depend on the outlines."""
    from wsi_pipeline.stages.segment.settings import SegmentSettings
    from wsi_pipeline.stages.segment.tissue import find_tissue
    from wsi_pipeline.stages.slides.formats.opening import open_slide
    from wsi_pipeline.stages.slides.reading.overview import read_overview
    from wsi_pipeline.stages.slides.reading.tiles import open_tiles
    from wsi_pipeline.stages.slides.slide import DamagedPixels

    rng = np.random.default_rng(0)
    sampled = [np.empty((0, 3), np.uint8)]
    with open_slide(path) as slide:
        tiles = open_tiles(slide, footprint, 512, "exact", colour)
        overview = read_overview(slide, slide_mpp, OVERVIEW_MPP, alive=alive)
        mask = find_tissue(overview.pixels, overview.downsample * slide_mpp, SegmentSettings()).mask
        spots = np.argwhere(mask if mask.any() else ~mask)[:, ::-1] * overview.downsample + overview.origin
        corners = np.unique(spots // footprint, axis=0).astype(int) * footprint
        for x, y in rng.permutation(corners)[:TILES].tolist():
            alive()
            with suppress(DamagedPixels):  # Damage is counted when the tile is encoded.
                pixels = tiles.read(x, y).reshape(-1, 3)
                sampled.append(pixels[rng.integers(len(pixels), size=PIXELS_A_TILE)])
    return fit_stain(np.concatenate(sampled))
