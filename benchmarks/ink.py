"""Score the tissue finder on one half of the pen slides. The ink network was trained on the development half.

python benchmarks/ink.py DATA_FOLDER [--half development]
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from pen_slides import PEN_MPP, PenSlide, halves, load_pen_slide

from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.segment.tissue import FINEST_MPP, find_tissue

# Optical densities in red, green and blue. The second is that of the thinner red strokes in pen-three-colours.png.
RED_INK = np.array([0.12, 1, 0.8])
TRANSLUCENT_RED = np.array([0.1, 0.8, 0.55])


class Score(NamedTuple):
    """Shares of the circled tissue and of the ink."""

    tissue_lost: float
    ink_kept: float


def as_it_is(slide: PenSlide) -> PenSlide:
    return slide


def enlarged(slide: PenSlide) -> PenSlide:
    """Imitate a slide that is out of focus, whose tissue has lost its grain."""
    zoom = PEN_MPP / FINEST_MPP
    pixels = cv2.resize(slide.pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
    return replace(slide, pixels=pixels, mpp=FINEST_MPP)


def in_red(slide: PenSlide) -> PenSlide:
    """Give the strokes the colour of a red pen, and leave them as dense as they were."""
    density = np.log(243 / slide.pixels.clip(1, 243))
    strokes = cv2.morphologyEx(slide.ink.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    share = cv2.blur(cv2.dilate(strokes, np.ones((9, 9), np.uint8)).astype(float), (3, 3))[..., None]
    density += share * (density.max(axis=2, keepdims=True) * RED_INK - density)
    return replace(slide, pixels=(243 * np.exp(-density)).astype(np.uint8))


def translucent_red(slide: PenSlide) -> PenSlide:
    """Add the strokes' mirror image in thin red, wherever it falls. Only the new strokes are scored as ink."""
    strokes = cv2.morphologyEx(slide.ink.view(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    density = np.log(243 / slide.pixels.min(axis=2).clip(1, 243)) * strokes
    amount = cv2.GaussianBlur(density / np.median(density[strokes > 0]), (0, 0), 1.5)[::-1, ::-1]
    pixels = (slide.pixels * np.exp(-amount[..., None] * TRANSLUCENT_RED)).astype(np.uint8)
    uncovered = slide.circled_tissue & (amount < 0.05)
    return replace(slide, pixels=pixels, circled_tissue=uncovered, ink=(amount > 0.5) & ~slide.ink)


def score(slide: PenSlide) -> Score:
    mask = find_tissue(slide.pixels, slide.mpp, SegmentSettings()).mask
    mask = cv2.resize(mask.view(np.uint8), slide.ink.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return Score(1 - mask[slide.circled_tissue].mean(), mask[slide.ink].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds pen/")
    parser.add_argument("--half", choices=["held out", "development"], default="held out")
    given = parser.parse_args()
    cv2.setNumThreads(1)
    slides = [load_pen_slide(given.data, name) for name in halves(given.data)[given.half]]
    print(f"{len(slides)} slides. Each cell has the mean, the worst slide, and the number of slides over 10%.\n")
    print("| Pictures | Circled tissue lost | Ink kept |")
    print("|---|--:|--:|")
    for form in (as_it_is, enlarged, in_red, translucent_red):
        scores = np.array([score(form(slide)) for slide in slides])
        cells = [f"{shares.mean():.1%} / {shares.max():.1%} / {(shares > 0.1).sum()}" for shares in scores.T]
        print(f"| {form.__name__.replace('_', ' ')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
