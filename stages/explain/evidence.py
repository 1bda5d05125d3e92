"""What each tile speaks for: the model's answer for that tile alone, faded where the bag gave it little attention.

A tile alone gets the same answer on any slide, which puts all slides on one scale. Gradients would be cheaper, but
through a saturated softmax or a normalisation they point the wrong way.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.aggregate.grid import square_cells
from wsi_pipeline.stages.aggregate.model import Model
from wsi_pipeline.stages.common.task import Task

FAINTEST = 0.25  # Not zero, since some aggregators use tiles that their attention does not show.
AT_ONCE = 256
COPIES = 23  # A user's aggregator may need several tiles. Every one has been tried on this many.


def tile_evidence(task: Task, models: Sequence[Model], bag: Bag, attention: np.ndarray) -> np.ndarray | None:
    """Return [tiles, the task's `evidence_names`], or None if the models have no answer for a bag of one tile."""
    for copies in (1, COPIES):
        with suppress(RuntimeError, IndexError, ValueError, ZeroDivisionError, AssertionError):
            alone = np.mean([_alone(task, model, bag, copies) for model in models], axis=0)
            if np.isfinite(alone).all():
                return alone * fading(attention)[:, None]
    return None


def fading(attention: np.ndarray) -> np.ndarray:
    """Return 1 for a tile of at least average attention, and less in proportion below that."""
    average = np.abs(attention).mean()
    return (attention / average).clip(FAINTEST, 1) if average else np.ones_like(attention)


@torch.no_grad()
def _alone(task: Task, model: Model, bag: Bag, copies: int) -> np.ndarray:
    features, cells = model.eval().inputs(Bag(bag.features[:1], None if bag.cells is None else square_cells(copies)))

    def logits(tile: Tensor) -> Tensor:
        return model.network(tile.repeat(copies, 1), cells).logits

    def outputs(tiles: Tensor) -> np.ndarray:
        try:
            with warnings.catch_warnings(action="ignore"):  # about operations that are not batched
                found = torch.vmap(logits)(tiles)
        except RuntimeError:  # This network cannot take many bags at once.
            found = torch.stack([logits(tile) for tile in tiles])
        return model.objective.predict(found.cpu().double()).numpy()

    pieces = np.split(bag.features, range(AT_ONCE, len(bag.features), AT_ONCE))
    each = np.concatenate([outputs(model.inputs(Bag(piece))[0]) for piece in pieces])
    return task.presenting.evidence(
        each, outputs(torch.zeros_like(features))[0]
    )  # Once scaled, zero is the average tile.
