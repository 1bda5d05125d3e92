"""Patterns: k-means clusters of a sample of a cohort's tiles.

Features are standardised and reduced to their first principal components, and a tile belongs to the nearest centre
there. All of that is linear, so the patterns are a `TileClassifier` of the features themselves.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.patterns.classifier import TileClassifier, float32_blocks, standardise

USUAL_PATTERNS = 12
MOST_PATTERNS = 100
COMPONENTS = 64
STARTS = 4  # of k-means, of which the tightest is kept
SAMPLE_TILES = 100_000
SAMPLE_VALUES = 110_000_000  # bounds the sample's memory where features are wide
PALETTE = (
    "#0072ff", "#ff8c00", "#00b83c", "#ffe600", "#00e0e0", "#e00000",
    "#101010", "#b4ff64", "#7a4a00", "#00665e", "#a0c8ff", "#ff00e6",
)  # fmt: skip
"""Strong colours, since they are laid half transparent over pink and purple."""


class Assigned(NamedTuple):
    """Each tile's pattern, counted from 0, and its distance from that one's centre; and the mean of the bag."""

    patterns: np.ndarray
    distances: np.ndarray
    mean_feature: np.ndarray


@dataclass(frozen=True)
class Patterns:
    """The clusters, the commonest first.

    Attributes:
        projection: With `offset`, takes features to the space of the centres, [components, width].
        offset: [components].
        centres: [patterns, components].
    """

    projection: np.ndarray
    offset: np.ndarray
    centres: np.ndarray

    @classmethod
    def fit(cls, sample: np.ndarray, count: int) -> Self:
        """Find `count` patterns in a float32 sample of tiles [tiles, width], which is overwritten."""
        from sklearn.cluster import KMeans
        from sklearn.utils.extmath import randomized_svd

        different = len(np.unique(sample.sum(1)))
        if different < count:
            raise UsageError(
                f"There are only {different} different tiles, too few for {count} patterns. "
                "Give more slides, or a lower number with --patterns."
            )
        mean, scale = standardise(sample)
        _, _, components = randomized_svd(sample, min(COMPONENTS, *sample.shape), n_iter=4, random_state=0)
        clusters = KMeans(count, n_init=STARTS, random_state=0).fit(sample @ components.T)
        by_size = np.argsort(-np.bincount(clusters.labels_, minlength=count), kind="stable")
        projection = components / scale
        return cls(projection, offset=-projection @ mean, centres=clusters.cluster_centers_[by_size])

    @cached_property
    def classifier(self) -> TileClassifier:
        """The nearest centre c to a point z is the one with the largest c·z - c·c / 2."""
        bias = self.centres @ self.offset - (self.centres**2).sum(1) / 2
        return TileClassifier.of(self.centres @ self.projection, bias)

    def assign(self, features: np.ndarray) -> Assigned:
        """Sort a bag's tiles into the patterns. Each block is widened to float32 once, since that is the main cost."""
        patterns = []
        distances = []
        total = np.zeros(features.shape[1])
        for block in float32_blocks(features):
            patterns.append(self.classifier.classify(block))
            points = block @ self.projection.T + self.offset
            distances.append(np.linalg.norm(points - self.centres[patterns[-1]], axis=1))
            total += block.sum(0)
        return Assigned(np.concatenate(patterns), np.concatenate(distances), mean_feature=total / len(features))


def sample_sizes(tiles: Sequence[int], width: int) -> np.ndarray:
    """Return how many tiles to take from each of these bags: all of a small one, and the same number from the rest."""
    counts = np.array(tiles)
    budget = min(SAMPLE_TILES, SAMPLE_VALUES // width)
    if counts.sum() <= budget:
        return counts
    ascending = np.sort(counts)
    in_smaller_bags = np.cumsum(ascending) - ascending
    even_share = (budget - in_smaller_bags) // np.arange(len(counts), 0, -1)
    return np.minimum(counts, max(1, even_share[even_share < ascending][0]))


def pattern_title(index: int) -> str:
    return f"Pattern {index + 1}"


def pattern_colours(count: int) -> list[str]:
    """Return a CSS colour for each pattern. Beyond those of the palette, hues go round by the golden angle."""
    further = (f"hsl({137.5 * number % 360:.0f} 80% {30 + 15 * (number % 3)}%)" for number in range(count))
    return [*PALETTE, *further][:count]
