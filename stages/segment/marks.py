"""Ink rule 2: what the network takes for ink, less whatever could be tissue after all.

Losing tissue is worse than keeping ink, and the network has seen few stains. So each mark must pass plain checks too.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_pipeline.stages.segment import ink_network
from wsi_pipeline.stages.segment.absorbance import Absorbance
from wsi_pipeline.stages.segment.filters import Filters, Mask, connected_to
from wsi_pipeline.stages.segment.ink import SHORTEST_STROKE, SMALLEST_MARK_MM2

# Log odds. A mark is all that may be ink around a part that surely is.
POSSIBLE, SURE = -1.0, 2.0
# A mark's surroundings, in microns from it. Nearer than this lies its own blurred rim.
NEAREST, FURTHEST = 100, 400
# The share of them that may look like the mark. Around strokes it is under 0.15, and around smooth tissue over 0.4.
MOST_ALIKE = 0.25
# DAB is far commoner than a brown pen.
MOST_ALIKE_IF_BROWN = 0.05


def find_marks(picture: NDArray[np.uint8], light: Absorbance, filters: Filters) -> Mask:
    """Mark ink wherever it lies, on glass or over tissue."""
    odds = ink_network.ink_log_odds(picture, light.glass, filters.mpp)
    marks = connected_to(odds > POSSIBLE, filters.larger_than(odds > SURE, SMALLEST_MARK_MM2))
    return _unlike_tissue(marks, light, filters) if marks.any() else marks


def _unlike_tissue(marks: Mask, light: Absorbance, filters: Filters) -> Mask:
    # Dense DAB is judged apart from any stroke that touches it.
    brown = marks & filters.wider_than((light.blue > 1.05 * light.green) & (light.green > 1.15 * light.red), 200)
    others, browns = (cv2.connectedComponents(each.view(np.uint8))[1] for each in (marks & ~brown, brown))
    numbers = np.where(brown, browns + others.max(), others)[marks]
    distance, nearest_pixel = cv2.distanceTransformWithLabels(
        (~marks).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    around = (distance * filters.mpp > NEAREST) & (distance * filters.mpp < FURTHEST)
    nearest, count = numbers[np.asarray(nearest_pixel, np.int32)[around] - 1], int(numbers.max()) + 1

    def means(values: NDArray[np.generic], of: NDArray[np.integer]) -> NDArray[np.float64]:
        return np.bincount(of, values, count) / np.maximum(np.bincount(of, minlength=count), 1)

    planes = (light.red, light.green, light.blue)
    red, green, _ = colours = np.array([means(plane[marks], numbers) for plane in planes])

    # Smooth tissue goes on beyond the part that looked like ink, in the same colour. A pen's colour ends at its edge.
    beside, own = np.array([plane[around] for plane in planes]), colours[:, nearest]
    strength = beside.sum(axis=0) / np.maximum(own.sum(axis=0), 0.01)
    alike = (strength > 0.35) & (np.abs(beside - strength * own).sum(axis=0) < 0.1 * beside.sum(axis=0))
    is_brown = means(brown[marks], numbers) > 0
    has_an_edge = means(alike, nearest) < np.where(is_brown, MOST_ALIKE_IF_BROWN, MOST_ALIKE)

    # Colloid, a clot or a core of a microarray is as round as a dot. In their colours, a mark must be a line.
    dense_red = (green > 1.3) & (red < 0.25 * green)
    stain_like = ((red < 0.55 * green) | is_brown) & ~dense_red
    in_a_line = filters.elongated(filters.bridge(marks, 150), SHORTEST_STROKE, np.inf)[marks]

    ink = np.zeros_like(marks)
    ink[marks] = has_an_edge[numbers] & (in_a_line | ~stain_like[numbers])
    return ink
