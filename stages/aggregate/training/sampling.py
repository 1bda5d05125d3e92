"""Samples of a large bag. They bound the cost of a step, and a network that never sees one twice memorises less."""

from dataclasses import dataclass

import numpy as np

from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.aggregate.training.gradients import LARGEST_PACKED, SIZE_STEP, tiles_kept

SMALLEST_SAMPLE = LARGEST_PACKED  # tiles. Several samples of this size share a pass.
VALIDATION_MULTIPLE = 4  # A validation sample is this many times as large as a training sample.
WINDOW_TILES = 25
MOST_WINDOWS = 16  # A larger sample has larger windows.
# Around witnesses, a sample is one part in so many of its bag. On more, attention grows so sharp that one odd tile
# counts as much as a lesion.
WITNESSED_PART = 16


def _sample_size(tiles: int) -> int:
    return max(tiles - tiles % SIZE_STEP, SMALLEST_SAMPLE)


@dataclass(frozen=True)
class Sampler:
    """Draws samples of bags.

    Attributes:
        tiles: The most tiles in a training sample.
        tile_dropout: The least share of a bag that a training sample leaves out.
        in_windows: Whether the network reads the layout, so that neighbours must stay neighbours.
    """

    tiles: int
    tile_dropout: float
    in_windows: bool

    @classmethod
    def sharing(cls, epoch_tiles: int, bags: int, tile_dropout: float, in_windows: bool) -> "Sampler":
        """Return the sampler that shares an epoch's tiles among so many bags."""
        return cls(_sample_size(epoch_tiles // bags), tile_dropout, in_windows)

    def for_training(self, bag: Bag, rng: np.random.Generator, witnesses: list[int]) -> Bag:
        """Return a sample that holds the rows `witnesses`, with its grid turned and flipped at random."""
        count = min(tiles_kept(len(bag.features), self.tile_dropout, recurring_sizes=True), self.tiles)
        if witnesses:
            count = min(count, _sample_size(len(bag.features) // WITNESSED_PART))
        sample = self._draw(bag, max(count, len(witnesses)), rng, witnesses)
        if sample.cells is None:
            return sample
        turned = sample.cells[:, rng.permutation(2)] * rng.choice([-1, 1], 2)
        return Bag(sample.features, turned - turned.min(0))

    def for_validation(self, bag: Bag, rng: np.random.Generator) -> Bag:
        return self._draw(bag, VALIDATION_MULTIPLE * self.tiles, rng, [])

    def _draw(self, bag: Bag, count: int, rng: np.random.Generator, witnesses: list[int]) -> Bag:
        """Return `count` tiles: those nearest to a few random centres, or else any."""
        tiles = len(bag.features)
        if count >= tiles:
            return bag
        rank = rng.random(tiles)
        if self.in_windows and bag.cells is not None:
            windows = min(max(count // WINDOW_TILES, 1), MOST_WINDOWS)
            centres = bag.cells[rng.choice(tiles, windows, replace=False)]
            across = np.abs(bag.cells[:, 0] - centres[:, :1])
            down = np.abs(bag.cells[:, 1] - centres[:, 1:])
            rank += np.maximum(across, down).min(0)
        rank[witnesses] = -1
        return bag.take(np.sort(np.argpartition(rank, count)[:count]))
