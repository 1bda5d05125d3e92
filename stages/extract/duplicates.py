"""Finding the slides that show the same section, from their features alone.

A copy that was shifted or cropped has other tiles, but each of them overlaps up to four of the original's, always at
the same offset. So two slides are duplicates if, at one offset, their tiles are far more alike than at the offsets
around it. That takes both slides' features, so only the pairs whose summaries are close are compared.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from wsi_pipeline.stages.extract.store import SlideFeatures

ROWS_AT_ONCE = 1024

NEIGHBOURS = 8
# A pair is compared if its gap is under this share of the gaps to the slides' eighth neighbours...
CLOSE = 0.6
# ...and so are the next closest: at least this many pairs, and more until they add up to this many tiles.
LEAST_PAIRS = 50
TILES_TO_COMPARE = 300_000
LEAST_COST = 30  # Comparing a smaller slide takes as long as one of this many tiles.

FEWEST_TILES = 8
FEWEST_CHANNELS = 32
SAMPLED_TILES = 128
MOST_DAMPED = 64  # directions
LEAST_MATCH = 0.48  # An exact copy has 1, and a shifted one over 0.6.
LEAST_MATCH_INSIDE = 0.35
LEAST_MATCH_OF_EDGES = 0.76  # where a section is too small or thin to have an inside
LEAST_MATCH_OF_ONE_OUTLINE = 0.88  # where two such have the same cells too, as the cores of a microarray may
ABOVE_CHANCE_INSIDE = 4.5  # standard deviations
ABOVE_CHANCE_OF_EDGES = 7
SAME_ROW = 0.3  # of the distance to the nearest other row of the same slide
SAME_ROWS_SHARE = 0.7
ROUNDING = 0.005  # of a row's length


def summarise(features: np.ndarray) -> np.ndarray:
    """Return the mean and the standard deviation of a slide's features, [2, width]."""
    sums = np.zeros((2, features.shape[1]))
    for start in range(0, len(features), ROWS_AT_ONCE):
        rows = features[start : start + ROWS_AT_ONCE].astype(np.float32)
        sums += rows.sum(axis=0), np.einsum("ij,ij->j", rows, rows)
    mean, mean_square = sums / len(features)
    return np.array([mean, np.sqrt(np.maximum(mean_square - mean**2, 0))], np.float32)


def pairs_to_compare(summaries: np.ndarray, tiles: Sequence[int]) -> list[tuple[int, int]]:
    """Return the pairs of slides that may be duplicates, in order.

    Args:
        summaries: What `summarise` gives for each slide, [slides, 2, width].
        tiles: Each slide's number of tiles.
    """
    count = len(summaries)
    if count < 2:
        return []
    points = _unit_rows(_standardised(summaries.reshape(count, -1)))
    neighbours = min(NEIGHBOURS, count - 1)
    nearest = np.empty((count, neighbours), int)
    gaps = np.empty((count, neighbours))
    for start in range(0, count, ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        cosines = points[rows] @ points.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        nearest[rows] = np.argpartition(cosines, -neighbours, axis=1)[:, -neighbours:]
        gaps[rows] = np.sqrt(np.maximum(1 - np.take_along_axis(cosines, nearest[rows], axis=1), 0))

    usual = gaps.max(axis=1) + 1e-2  # Among many copies, even the eighth neighbour is one.
    shares = (gaps / np.sqrt(usual[:, None] * usual[nearest])).ravel()
    ends = np.sort(np.c_[np.repeat(np.arange(count), neighbours), nearest.ravel()], axis=1)
    pairs, first = np.unique(ends, axis=0, return_index=True)
    order = np.argsort(shares[first], kind="stable")
    pairs = pairs[order]
    is_close = shares[first][order] < CLOSE
    spent = np.cumsum(np.maximum(tiles, LEAST_COST)[pairs].sum(axis=1) * ~is_close)
    chosen = is_close | (np.cumsum(~is_close) <= LEAST_PAIRS) | (spent <= TILES_TO_COMPARE)
    return sorted((one, other) for one, other in pairs[chosen].tolist())


class Section:
    """A slide's tiles, ready to be compared with another's.

    Attributes:
        rows: Their features.
        cells: The places that they take on a grid of tiles. Of tiles that overlap, one stands for each cell.
    """

    def __init__(self, tiles: SlideFeatures) -> None:
        self.rows = tiles.features
        self.cells = np.empty((0, 2), int)
        if tiles.coords is not None and tiles.footprint:
            self.cells, self._row_of_cell = np.unique(tiles.coords // tiles.footprint, axis=0, return_index=True)

    def is_same_as(self, other: "Section") -> bool:
        """Tell whether most of the smaller of the two is also in the larger."""
        smaller, larger = sorted((self, other), key=lambda section: len(section.rows))
        if min(len(self.cells), len(other.cells)) < FEWEST_TILES or self.rows.shape[1] < FEWEST_CHANNELS:
            return _share_rows(smaller.rows, larger.rows)
        match = _best_match(smaller, larger)
        if not match.reaches(LEAST_MATCH):
            return False
        # Two small sections of the same shape match at their edges, so the inside must agree.
        if min(len(self.inside.cells), len(other.inside.cells)) >= FEWEST_TILES:
            is_certain = _best_match(smaller.inside, larger.inside).reaches(LEAST_MATCH_INSIDE, ABOVE_CHANCE_INSIDE)
        else:
            one_outline = np.array_equal(self.cells - self.cells.min(0), other.cells - other.cells.min(0))
            least = LEAST_MATCH_OF_ONE_OUTLINE if one_outline else LEAST_MATCH_OF_EDGES
            is_certain = match.reaches(least, ABOVE_CHANCE_OF_EDGES)
        return is_certain or _share_rows(smaller.rows, larger.rows)

    @cached_property
    def inside(self) -> "Section":
        """The cells that have a neighbour on each of their four sides."""
        taken = set(map(tuple, self.cells.tolist()))
        is_inside = [{(x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)} <= taken for x, y in self.cells.tolist()]
        return Section(SlideFeatures(self.rows[self._row_of_cell[is_inside]], self.cells[is_inside], footprint=1))

    @cached_property
    def details(self) -> np.ndarray:
        """A unit vector for each cell, of what tells it from the slide's other cells.

        The directions in which the slide varies most, such as from tumour to stroma or from tissue to glass, are
        common to many slides. They are damped to the strength of the rest.
        """
        rows = _standardised(self.rows[self._row_of_cell])
        sample = rows[_spread_out(len(rows), 2 * MOST_DAMPED)]
        variances, weights = np.linalg.eigh(sample @ sample.T)
        strengths = np.sqrt(np.maximum(variances[-(min(sample.shape) // 2) - 1 :], 1e-9))
        directions = (weights[:, -len(strengths) :] / strengths).T @ sample
        rows -= (rows @ directions.T * (1 - strengths[0] / strengths)) @ directions
        return _unit_rows(rows)


class Match(NamedTuple):
    """How alike two sections' tiles are at their best offset, and the standard deviation of that by chance."""

    score: float
    chance: float

    def reaches(self, least: float, deviations: float = 0) -> bool:
        return self.score >= max(least, deviations * self.chance)


def _best_match(smaller: Section, larger: Section) -> Match:
    sample = _spread_out(len(smaller.cells), SAMPLED_TILES)
    cosines = smaller.details[sample] @ larger.details.T
    offsets = (smaller.cells[sample, None] - larger.cells).reshape(-1, 2)
    offsets -= offsets.min(axis=0) - 2
    shape = offsets.max(axis=0) + 3
    by_offset = np.bincount(offsets[:, 0] * shape[1] + offsets[:, 1], cosines.ravel(), shape.prod()).reshape(shape)

    # A shift by part of a tile spreads the match over 2 × 2 offsets. The twelve around those show what is usual there.
    totals = np.pad(by_offset.cumsum(axis=0).cumsum(axis=1), (1, 0))
    inner = totals[3:-1, 3:-1] - totals[1:-3, 3:-1] - totals[3:-1, 1:-3] + totals[1:-3, 1:-3]
    outer = totals[4:, 4:] - totals[:-4, 4:] - totals[4:, :-4] + totals[:-4, :-4]
    match = (inner - (outer - inner) / 3).max() / len(sample)
    return Match(float(match), chance=float(2 * cosines.std() / np.sqrt(len(sample))))


def _share_rows(smaller: np.ndarray, larger: np.ndarray) -> bool:
    """Tell whether most rows are in both, in any order. This serves where the tiles' layout says too little."""
    if len(larger) > 2 * len(smaller):
        return False
    sample = _spread_out(len(smaller), SAMPLED_TILES)
    rows = smaller[sample].astype(np.float32)
    if len(smaller) < FEWEST_TILES:
        limit = ROUNDING * np.linalg.norm(rows, axis=1)
    else:
        own = _distances(rows, smaller)
        own[np.arange(len(sample)), sample] = np.inf
        limit = SAME_ROW * own.min(axis=1)
    return bool(np.mean(_distances(rows, larger).min(axis=1) < limit) >= SAME_ROWS_SHARE)


def _distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    centre = rows.mean(axis=0)  # It keeps the squares small enough for single precision.
    rows = rows - centre
    others = others - centre
    squares = (rows**2).sum(axis=1)[:, None] + (others**2).sum(axis=1) - 2 * rows @ others.T
    return np.sqrt(np.maximum(squares, 0))


def _spread_out(count: int, most: int) -> np.ndarray:
    """Return up to `most` evenly spaced indices."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _standardised(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float32)
    rows -= rows.mean(axis=0)
    variances = np.einsum("ij,ij->j", rows, rows) / len(rows)
    rows /= np.sqrt(variances + 0.05 * variances.mean() + 1e-12)  # A channel that hardly varies must not decide.
    return rows


def _unit_rows(rows: np.ndarray) -> np.ndarray:
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] + 1e-12
    return rows
