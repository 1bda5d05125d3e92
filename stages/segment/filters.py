"""Filters on a picture, with sizes in microns instead of pixels."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Plane = NDArray[np.float32]


@dataclass(frozen=True)
class Filters:
    """Neighbourhood operations at `mpp` microns a pixel. No window is narrower than three pixels."""

    mpp: float

    def side(self, microns: float) -> int:
        """Return the odd number of pixels nearest to a length."""
        return max(3, 2 * int(microns / self.mpp / 2) + 1)

    def mean(self, values: Plane | Mask, width: float) -> Plane:
        """Return the mean over a square around each pixel."""
        return np.asarray(cv2.blur(values.astype(np.float32, copy=False), (self.side(width),) * 2), np.float32)

    def grow(self, mask: Mask, radius: float) -> Mask:
        """Add all that lies within `radius` of the mask."""
        return self._morph(mask, cv2.MORPH_DILATE, 2 * radius)

    def wider_than(self, mask: Mask, width: float) -> Mask:
        """Return the parts of the mask in which a disc of this width fits."""
        return self._morph(mask, cv2.MORPH_OPEN, width)

    def bridge(self, mask: Mask, width: float) -> Mask:
        """Close gaps narrower than `width`, except those between the mask and the picture's border."""
        margin = self.side(width)
        return self._morph(np.pad(mask, margin), cv2.MORPH_CLOSE, width)[margin:-margin, margin:-margin].copy()

    def relief(self, values: Plane, width: float) -> Plane:
        """Return the highest less the lowest value in a square around each pixel."""
        window = np.ones((self.side(width),) * 2, np.uint8)
        return np.asarray(cv2.morphologyEx(values, cv2.MORPH_GRADIENT, window), np.float32)

    def ridges(self, values: Plane, width: float) -> Plane:
        """Return how far each value stands above its surroundings, in features narrower than `width`."""
        window = np.ones((self.side(width),) * 2, np.uint8)
        return np.asarray(cv2.morphologyEx(values, cv2.MORPH_TOPHAT, window), np.float32)

    def spots(self, values: Plane, width: float) -> Plane:
        """Return how far each value stands above its surroundings in every direction, which a line's values do not."""
        side = self.side(width)
        diagonal = np.eye(side, dtype=np.uint8)
        lines = [np.ones((1, side), np.uint8), np.ones((side, 1), np.uint8), diagonal, diagonal[::-1].copy()]
        return np.asarray(np.minimum.reduce([cv2.morphologyEx(values, cv2.MORPH_TOPHAT, line) for line in lines]))

    def centres(self, mask: Mask) -> Mask:
        """Return one pixel for each piece."""
        *_, centroids = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        columns, rows = np.rint(centroids[1:]).astype(int).T
        centres = np.zeros_like(mask)
        centres[rows, columns] = True
        return centres

    def larger_than(self, mask: Mask, mm2: float) -> Mask:
        """Return the pieces of at least this area."""
        if not mask.any():
            return mask
        pieces, areas = _pieces(mask)
        return mask & (areas >= mm2 * 1e6 / self.mpp**2)[pieces]

    def fill_holes(self, mask: Mask, mm2: float) -> Mask:
        """Fill the holes smaller than `mm2`. What reaches the picture's border is not a hole."""
        outside = np.pad(~mask, 1, constant_values=True)
        gaps, areas = _pieces(outside, connectivity=4)
        small = areas < mm2 * 1e6 / self.mpp**2
        small[gaps[0, 0]] = False
        return mask | small[gaps[1:-1, 1:-1]]

    def elongated(self, mask: Mask, shortest: float) -> Mask:
        """Return the pieces that are shaped like a line: longer than `shortest`, and over twice as long as wide."""
        if not mask.any():
            return mask
        pieces, areas = _pieces(mask)
        width = np.ones(len(areas), np.float32)
        np.maximum.at(width, pieces[mask], 2 * cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3)[mask])
        length = areas / width
        is_line = (length > 2 * width) & (length * self.mpp > shortest)
        return mask & is_line[pieces]

    def rectangles(self, mask: Mask) -> Mask:
        """Return the pieces that fill the upright box around them, and are at least five pixels wide."""
        _, pieces, boxes, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        width, height, area = np.asarray(boxes, np.int64)[:, 2:].T
        is_rectangle = (area > 0.95 * width * height) & (np.minimum(width, height) >= 5)
        return mask & is_rectangle[np.asarray(pieces, np.int32)]

    def _morph(self, mask: Mask, operation: int, width: float) -> Mask:
        if not mask.any():
            return mask
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (self.side(width),) * 2)
        return cv2.morphologyEx(mask.view(np.uint8), operation, disc) > 0


def connected_to(mask: Mask, seeds: Mask) -> Mask:
    """Return the pieces of `mask` that hold a seed."""
    pieces, areas = _pieces(mask)
    seeded = np.zeros(len(areas), bool)
    seeded[pieces[seeds & mask]] = True
    return seeded[pieces]


def _pieces(mask: Mask, connectivity: int = 8) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """Number the connected pieces from 1, and count the pixels of each."""
    count, numbers = cv2.connectedComponents(mask.view(np.uint8), connectivity=connectivity)
    pieces = np.asarray(numbers, np.int32)
    return pieces, np.bincount(pieces[mask], minlength=count)
