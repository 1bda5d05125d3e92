"""What JPEG 2000's reduced decode does to a tile, as a matrix.

It keeps the wavelet's low-pass band. That is sharper than a block's mean, sits on the first pixel of each block and not
on its centre, and is mirrored at the edges of each stored tile. A resize that knows the filter can undo the difference,
so a tile need be decoded at little more than the encoder's size.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

Filter = Literal["9/7", "5/3"]

# JPEG 2000's analysis filters, from the centre outward.
LOW_PASS = {
    "9/7": (0.602949018236, 0.266864118443, -0.078223266529, -0.016864118443, 0.026748757411),
    "5/3": (0.75, 0.25, -0.125),
}
MARGIN = 5  # decoded pixels beyond a tile's edge, which cover the reach of every filter


class Phase(NamedTuple):
    """Where a tile lies along one axis. Tiles with the same phases are filtered alike.

    Attributes:
        period: the pixels after which the filter repeats.
        first: the place of the tile's first decoded pixel in its period, in decoded pixels.
        offset: the pixels by which the tile truly starts after that one's block.
    """

    period: int
    first: int
    offset: int


@dataclass(frozen=True)
class ReducedDecode:
    """How the tiles of one footprint were decoded. Lengths are in pixels of the pyramid level that was read.

    Attributes:
        filter: the codec's filter.
        reduction: the pixels that become one, along each axis.
        stored_size: a stored tile's width and height.
        level_downsample: that of the level.
        span: a tile's side.
        side: its side as decoded.
    """

    filter: Filter
    reduction: int
    stored_size: tuple[int, int]
    level_downsample: float
    span: int
    side: int

    def phase(self, position: int, axis: int) -> Phase:
        """Return the phase of a tile whose corner has this level-0 position, across (axis 0) or down (axis 1)."""
        period = self.stored_size[axis]
        first = round(position / (self.level_downsample * self.reduction))
        offset = round(position / self.level_downsample) - first * self.reduction
        return Phase(period, first % (period // self.reduction), offset)

    def matrix(self, phase: Phase) -> tuple[np.ndarray, slice]:
        """Return the filter [side, pixels] over the tile and a margin around it, and the tile's own columns in it."""
        block = _period_matrix(self.filter, phase.period, self.reduction)
        margin = MARGIN * self.reduction
        width = self.side * self.reduction + 2 * margin
        start = phase.first * self.reduction - margin
        matrix = np.zeros((self.side, width))
        for row in range(self.side):
            periods, inside = divmod(phase.first + row, len(block))
            (columns,) = block[inside].nonzero()
            matrix[row, periods * phase.period + columns - start] = block[inside, columns]
        return matrix, slice(margin + phase.offset, margin + phase.offset + self.span)


@cache
def _period_matrix(filter: Filter, period: int, reduction: int) -> np.ndarray:
    """Return the matrix [period / reduction, period] that gives one period's decoded pixels."""
    matrix = np.eye(period)
    taps = LOW_PASS[filter]
    reach = len(taps) - 1
    while len(matrix) > period // reduction:
        mirrored = np.pad(matrix, ((reach, reach), (0, 0)), mode="reflect")
        shifts = range(2 * reach + 1)
        matrix = np.sum([taps[abs(shift - reach)] * mirrored[shift : shift + len(matrix) : 2] for shift in shifts], 0)
    return matrix
