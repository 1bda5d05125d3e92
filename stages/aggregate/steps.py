"""The gradient of one window of bags, holding one bag's graph at a time."""

from collections.abc import Sequence

import torch

from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.aggregate.model import Model
from wsi_pipeline.stages.aggregate.networks.contract import Output
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample

FEWEST_TILES = 4


def accumulate_gradients(
    model: Model, bags: Sequence[Bag], samples: Sequence[Sample], seeds: Sequence[int], settings: TrainSettings
) -> float:
    """Add the gradient of the window's mean loss to the model, and return that loss.

    A bag's seed fixes its dropout, so that it can be replayed.
    """

    def forward(position: int) -> Output:
        return _augmented(model, bags[position], samples[position], seeds[position], settings)

    positions, objective = range(len(bags)), model.objective
    if not objective.couples_samples:
        losses = []
        for position in positions:
            output = forward(position)
            loss = objective.loss(output.logits[None], [samples[position]])
            ((loss + output.aux_loss) / len(bags)).backward()
            losses.append(loss.detach())
        return float(torch.stack(losses).mean())
    with torch.no_grad():
        logits = torch.stack([forward(position).logits for position in positions])
    loss = objective.loss(logits.requires_grad_(), samples)
    (slopes,) = torch.autograd.grad(loss, logits)
    for position in positions:
        output = forward(position)
        ((output.logits * slopes[position]).sum() + output.aux_loss / len(bags)).backward()
    return float(loss.detach())


def _augmented(model: Model, bag: Bag, sample: Sample, seed: int, settings: TrainSettings) -> Output:
    torch.default_generator.manual_seed(seed)
    if model.scaler.mean.is_cuda:
        torch.cuda.manual_seed(seed)
    tiles = len(bag.features)
    keep = max(round(tiles * (1 - settings.tile_dropout)), FEWEST_TILES)
    if keep < tiles:
        rows = torch.randperm(tiles)[:keep].sort().values.numpy()
        bag = Bag(bag.features[rows], None if bag.cells is None else bag.cells[rows])
    output = model.network(*model.inputs(bag), model.objective.class_index(sample))
    return output._replace(aux_loss=output.aux_loss + model.objective.penalty(output.logits, settings))
