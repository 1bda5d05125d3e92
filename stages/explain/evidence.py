"""Evidence: what each tile speaks for.

It is the model's answer for that tile alone, faded where the bag gave the tile little attention. A tile alone gets the
same answer on any slide, which puts all slides on one scale. Gradients would be cheaper, but through a saturated
softmax or a normalisation they point the wrong way.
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
TILES_AT_ONCE = 256
COPIES = 23  # A user's aggregator may need several tiles. Every one has been tried on this many.
TOO_FEW_TILES = (RuntimeError, IndexError, ValueError, ZeroDivisionError, AssertionError)


def tile_evidence(task: Task, models: Sequence[Model], bag: Bag, attention: np.ndarray) -> np.ndarray | None:
    """Return the evidence [tiles, the task's `evidence_names`], or None if the models have no answer for one tile.

    Args:
        task: Turns outputs into signed evidence.
        models: Those that predict the bag. Their evidence is averaged.
        bag: The tiles.
        attention: Each tile's, from the whole bag.
    """
    for copies in (1, COPIES):
        with suppress(*TOO_FEW_TILES):
            alone = np.mean([_evidence_alone(task, model, bag, copies) for model in models], axis=0)
            if np.isfinite(alone).all():
                return alone * fading(attention)[:, None]
    return None


def fading(attention: np.ndarray) -> np.ndarray:
    """Return 1 for a tile of at least average attention, and less in proportion below that."""
    average = np.abs(attention).mean()
    return (attention / average).clip(FAINTEST, 1) if average else np.ones_like(attention)


@torch.no_grad()
def _evidence_alone(task: Task, model: Model, bag: Bag, copies: int) -> np.ndarray:
    """Return each tile's evidence when the model is shown a bag of nothing but copies of it."""
    first_tile = Bag(bag.features[:1], None if bag.cells is None else square_cells(copies))
    scaled, cells = model.eval().inputs(first_tile)

    def logits_of(tile: Tensor) -> Tensor:
        return model.network(tile.repeat(copies, 1), cells).logits

    def outputs_of(tiles: Tensor) -> np.ndarray:
        try:
            with warnings.catch_warnings(action="ignore"):  # about operations that are not batched
                logits = torch.vmap(logits_of)(tiles)
        except RuntimeError:  # This network cannot take many bags at once.
            logits = torch.stack([logits_of(tile) for tile in tiles])
        return model.objective.predict(logits.cpu().double()).numpy()

    outputs = []
    for start in range(0, len(bag.features), TILES_AT_ONCE):
        tiles, _ = model.inputs(Bag(bag.features[start : start + TILES_AT_ONCE]))
        outputs.append(outputs_of(tiles))
    average_tile = torch.zeros_like(scaled)  # Scaling takes the mean feature to zero.
    return task.presenting.evidence(np.concatenate(outputs), outputs_of(average_tile)[0])
