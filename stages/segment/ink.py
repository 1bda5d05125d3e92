"""Find pen strokes, printed marks and the dark edge of a coverslip.

A small network proposes the marks. Losing tissue is worse than keeping ink, and the network has seen few stains, so
each mark must also pass plain checks. Lengths are in microns.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_pipeline.stages.segment.absorbance import Absorbance
from wsi_pipeline.stages.segment.filters import Filters, Mask, connected_to
from wsi_pipeline.stages.segment.ink_network import ink_log_odds

# A mark is all that may be ink around a part that surely is.
POSSIBLE_LOG_ODDS = -1.0
SURE_LOG_ODDS = 2.0
# Blood in a vessel is red, smooth and long too, so a mark in a stain's colour needs more.
CERTAIN_LOG_ODDS = 4.5
# Where the picture is nearly clear or nearly opaque, there is little tissue to lose, and a mark is followed further.
FAINTLY_POSSIBLE_LOG_ODDS = -3.0
SMALLEST_MARK_MM2 = 0.02
SHORTEST_STROKE = 1000
LONGEST_VESSEL = 4000
# Ink lies above the plane of focus, so it tints this much beyond its edge.
MARGIN = 10

# A mark's surroundings lie between these distances from it. Nearer lies its own blurred rim.
RIM = 100
SURROUNDINGS = 400
# The share of them that may look like the mark. Around strokes it is under 0.15, and around smooth tissue over 0.4.
MOST_ALIKE = 0.25
# DAB is far commoner than a brown pen.
MOST_ALIKE_IF_BROWN = 0.05
# Two marks are by one pen if their shares of red, green and blue density differ by less than this in all.
SAME_PEN = 0.15


def find_ink(picture: NDArray[np.uint8], light: Absorbance, filters: Filters) -> Mask:
    """Mark ink wherever it lies in an RGB picture, on glass or over tissue."""
    odds = ink_log_odds(picture, light.glass.colour, filters.mpp)
    little_to_lose = (light.peak < 0.25) | (light.peak > 1.5)
    possible = odds > np.where(little_to_lose, FAINTLY_POSSIBLE_LOG_ODDS, POSSIBLE_LOG_ODDS)
    marks = connected_to(possible, filters.larger_than(odds > SURE_LOG_ODDS, SMALLEST_MARK_MM2))
    # A photograph through a microscope shows less than the width of a stroke, and nothing to compare a mark with.
    if not marks.any() or (marks.mean() > 0.5 and not light.glass.seen):
        return np.zeros_like(marks)
    certain = filters.larger_than(odds > CERTAIN_LOG_ODDS, SMALLEST_MARK_MM2)
    ink = _unlike_tissue(marks, certain, light, filters)
    # Unlike `filters.grow`, this adds nothing where a pixel is wider than the margin.
    return cv2.distanceTransform((~ink).view(np.uint8), cv2.DIST_L2, 3) <= MARGIN / filters.mpp


def _unlike_tissue(marks: Mask, certain: Mask, light: Absorbance, filters: Filters) -> Mask:
    """Return the marks that end at an edge, and that have either a pen's colour or a stroke's shape."""
    # Dense DAB is judged apart from any stroke that touches it.
    brown = marks & filters.wider_than((light.blue > 1.05 * light.green) & (light.green > 1.15 * light.red), 200)
    _, other_numbers = cv2.connectedComponents((marks & ~brown).view(np.uint8))
    _, brown_numbers = cv2.connectedComponents(brown.view(np.uint8))
    numbers = np.where(brown, brown_numbers + other_numbers.max(), other_numbers)[marks]
    count = int(numbers.max()) + 1
    colours = np.array([_means(plane[marks], numbers, count) for plane in (light.red, light.green, light.blue)])
    is_brown = _means(brown[marks], numbers, count) > 0

    # Smooth tissue goes on beyond the part that looked like ink, in the same colour. A pen's colour ends at its edge.
    alike = _share_of_surroundings_alike(marks, numbers, colours, light, filters)
    has_an_edge = alike < np.where(is_brown, MOST_ALIKE_IF_BROWN, MOST_ALIKE)

    # Colloid, a clot or a core of a microarray is as round as a dot. In their colours, a mark must be a line.
    red, green, _ = colours
    stain_coloured = (red < 0.55 * green) | is_brown
    dense_red = (green > 1.3) & (red < 0.25 * green)
    is_line = _means(_stroke_shaped(marks, light, filters)[marks], numbers, count) > 0.5
    is_certain = _means(certain[marks], numbers, count) > 0
    by_a_pen = has_an_edge & is_certain & (is_line | dense_red)

    # That pen may have left dots and fainter marks too.
    hues = colours / np.maximum(colours.sum(axis=0), 0.01)
    hue_distances = np.abs(hues[:, :, None] - hues[:, None, by_a_pen]).sum(axis=0)
    by_the_same_pen = (hue_distances < SAME_PEN).any(axis=1)

    ink = np.zeros_like(marks)
    ink[marks] = (has_an_edge & (by_the_same_pen | ~stain_coloured))[numbers]
    return ink


def _stroke_shaped(marks: Mask, light: Absorbance, filters: Filters) -> Mask:
    """Return the marks that are lines, and that either reach open glass or are longer than a vessel is in a section."""
    joined = filters.bridge(marks, 150)
    open_glass = filters.wider_than(light.peak < 0.08, 600)
    on_glass = connected_to(filters.elongated(joined, SHORTEST_STROKE), filters.grow(open_glass, SURROUNDINGS))
    return on_glass | filters.elongated(joined, LONGEST_VESSEL)


def _share_of_surroundings_alike(
    marks: Mask, numbers: NDArray[np.integer], colours: NDArray[np.float64], light: Absorbance, filters: Filters
) -> NDArray[np.float64]:
    """Return, for each mark, how much of what is around it has its hue and over a third of its density.

    Args:
        marks: All marks.
        numbers: For each of their pixels, in row order, the number of its mark.
        colours: The marks' mean densities [3, marks].
        light: The picture.
        filters: Its scale.
    """
    distance, nearest_pixel = cv2.distanceTransformWithLabels(
        (~marks).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    around = (distance * filters.mpp > RIM) & (distance * filters.mpp < SURROUNDINGS)
    nearest_mark = numbers[np.asarray(nearest_pixel, np.int32)[around] - 1]
    beside = np.array([plane[around] for plane in (light.red, light.green, light.blue)])
    own = colours[:, nearest_mark]
    strength = beside.sum(axis=0) / np.maximum(own.sum(axis=0), 0.01)
    same_hue = np.abs(beside - strength * own).sum(axis=0) < 0.1 * beside.sum(axis=0)
    return _means((strength > 0.35) & same_hue, nearest_mark, colours.shape[1])


def _means(values: NDArray[np.generic], numbers: NDArray[np.integer], count: int) -> NDArray[np.float64]:
    """Return the mean of the values that have each number below `count`."""
    return np.bincount(numbers, values, count) / np.maximum(np.bincount(numbers, minlength=count), 1)
