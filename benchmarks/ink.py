"""Score the ink rules on one half of the pen slides. The network was trained on the development half.

python benchmarks/ink.py DATA_FOLDER [--half development] [--rules 1 2]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from pen_slides import PEN_MPP, PenSlide, halves, load_pen_slide

from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.segment.tissue import FINEST_MPP, find_tissue

Picture = tuple[NDArray[np.uint8], float]
RED_INK = np.array([0.12, 1, 0.8])


def as_it_is(slide: PenSlide) -> Picture:
    return slide.pixels, PEN_MPP


def enlarged(slide: PenSlide) -> Picture:
    """The overview of a slide that is out of focus: tissue has lost its grain."""
    zoom = PEN_MPP / FINEST_MPP
    return np.asarray(
        cv2.resize(slide.pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC), np.uint8
    ), FINEST_MPP


def in_red(slide: PenSlide) -> Picture:
    """The same strokes, as dense as they were, in the colour of a red pen."""
    density = np.log(243 / slide.pixels.clip(1, 243))
    strokes = cv2.morphologyEx(slide.ink.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    share = cv2.blur(cv2.dilate(strokes, np.ones((9, 9), np.uint8)).astype(float), (3, 3))[..., None]
    density += share * (density.max(axis=2, keepdims=True) * RED_INK - density)
    return (243 * np.exp(-density)).astype(np.uint8), PEN_MPP


def score(slide: PenSlide, form: Callable[[PenSlide], Picture], rule: int) -> tuple[float, float, float]:
    """Return the share of circled tissue that is lost, the share of ink that is kept, and the CPU seconds."""
    picture, settings, began = form(slide), SegmentSettings(ink_rule=rule), time.process_time()
    mask = find_tissue(*picture, settings).mask
    seconds = time.process_time() - began
    mask = cv2.resize(mask.view(np.uint8), slide.ink.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return 1 - mask[slide.circled_tissue].mean(), mask[slide.ink].mean(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds pen/")
    parser.add_argument("--half", choices=["held out", "development"], default="held out")
    parser.add_argument("--rules", type=int, nargs="+", default=[1, 2])
    given = parser.parse_args()
    cv2.setNumThreads(1)
    slides = [load_pen_slide(given.data, name) for name in halves(given.data)[given.half]]
    print(f"{len(slides)} slides\n")
    print(
        "| Pictures | Rule | Lose over 10% of tissue | Most lost | Keep over 10% of ink | Most kept | CPU s a slide |"
    )
    print("|---|" + "--:|" * 6)
    for form in (as_it_is, enlarged, in_red):
        for rule in given.rules:
            lost, kept, seconds = np.array([score(slide, form, rule) for slide in slides]).T
            cells = [f"{(shares > 0.1).sum()} | {shares.max():.1%}" for shares in (lost, kept)]
            print(
                f"| {form.__name__.replace('_', ' ')} | {rule} | {' | '.join(cells)} | {seconds.mean():.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
