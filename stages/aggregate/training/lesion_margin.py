"""Augments tiles' features in training, so that an unusual normal tile is not taken for a small lesion.

A pooling that saturates, as DeltaMIL's and Querent's do, counts one such tile as much as a lesion. It learns to accept
only the normal tiles that it was trained on, and a new slide nearly always has one that is more unusual.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wsi_pipeline.stages.aggregate.bags import Bag

JITTER = 0.35  # of a random tile's difference from the mean tile
JITTER_TILES = 32  # of each training bag, which give those differences
DECOYS = 0.1  # of a bag's tiles
DECOY_REACH = 0.5  # of the way to a lesion's tile, at most. Any further, and a decoy would be one.


class Jitter:
    """Moves each tile a little along the ways in which the cohort's tiles differ anyway."""

    def __init__(self, bags: Iterable[Bag], rng: np.random.Generator) -> None:
        tiles = np.concatenate([rng.choice(bag.features, JITTER_TILES) for bag in bags]).astype(np.float32)
        self.shifts = JITTER * (tiles - tiles.mean(0))

    def __call__(self, bag: Bag, rng: np.random.Generator) -> Bag:
        shifts = rng.choice(self.shifts, len(bag.features))
        return Bag(bag.features + _beside(bag, shifts), bag.cells)


def with_decoys(bag: Bag, lesion: np.ndarray, rng: np.random.Generator) -> Bag:
    """Move some tiles part of the way to random tiles of `lesion`. The bag keeps its label."""
    tiles = len(bag.features)
    is_decoy = rng.random((tiles, 1)) < DECOYS
    reach = DECOY_REACH * rng.random((tiles, 1), np.float32) * is_decoy
    targets = _beside(bag, rng.choice(lesion, tiles))
    return Bag(bag.features + _beside(bag, reach) * (targets - bag.features), bag.cells)


def _beside(bag: Bag, values: np.ndarray) -> Any:
    """Put the values where the bag's features are. Whole bags stay on a GPU."""
    return torch.from_numpy(values).to(bag.features.device) if isinstance(bag.features, Tensor) else values
