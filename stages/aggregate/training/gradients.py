"""The gradient of one window of bags, holding one graph at a time: a large bag's, or that of several small ones."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.aggregate.model import Model
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.extract.tuning import has_bfloat16

FEWEST_TILES = 4  # that tile dropout leaves
PACKED_TILES = 768  # in one pass over several bags
LARGEST_PACKED = 128  # tiles in any one bag of such a pass
FEWEST_FOR_BFLOAT16 = 256  # tiles in one pass. On fewer, casting costs more than it saves.
SIZE_STEP = 64  # A CPU compiles its bfloat16 kernels anew for each size of bag, so sizes are made to recur.


def accumulate_gradients(
    model: Model, bags: Sequence[Bag], samples: Sequence[Sample], seeds: Sequence[int], settings: TrainSettings
) -> Tensor:
    """Add the gradient of the window's mean loss to the model, and return that loss without waiting for the device.

    A loss that couples the samples is taken in two steps: all logits with no graph, and then each pass again with its
    slope. `seeds` has one for each bag. That of a pass's first bag fixes its dropout, so that it can be replayed.
    """

    def forward(part: slice) -> tuple[Tensor, Tensor]:
        return _augmented(model, bags[part], samples[part.start], seeds[part.start], settings)

    objective = model.objective
    parts = []
    start = 0
    for group in _groups(model, bags, 1 - settings.tile_dropout):
        parts.append(slice(start, start + len(group)))
        start += len(group)
    if not objective.couples_samples or len(parts) == 1:
        losses = []
        for part in parts:
            logits, extra = forward(part)
            loss = objective.loss(logits, samples[part])
            share = len(logits) / len(bags)
            ((loss + extra) * share).backward()
            losses.append(loss.detach() * share)
        return torch.stack(losses).sum()
    with torch.no_grad():
        together = torch.cat([forward(part)[0] for part in parts])
    loss = objective.loss(together.requires_grad_(), samples)
    (slopes,) = torch.autograd.grad(loss, together)
    for part in parts:
        logits, extra = forward(part)
        ((logits * slopes[part]).sum() + extra * (len(logits) / len(bags))).backward()
    return loss.detach()


@torch.no_grad()
def validation_logits(model: Model, bags: Iterable[Bag], settings: TrainSettings) -> Tensor:
    """As `Model.logits`, but with training's shortcuts, which move the last digits. No reported score uses them."""
    return torch.cat([_forward(model.eval(), group, None, settings)[0] for group in _groups(model, bags, 1)]).cpu()


def trains_in_bfloat16(model: Model) -> bool:
    """Tell whether both the network and its device are fit for it."""
    return model.network.takes_bfloat16 and has_bfloat16(model.device)


def _groups(model: Model, bags: Iterable[Bag], kept_share: float) -> Iterator[list[Bag]]:
    """Gather consecutive bags that can share a pass."""
    group: list[Bag] = []
    tiles = 0.0
    for bag in bags:
        size = len(bag.features) * kept_share
        if size > LARGEST_PACKED or not model.network.packs:
            size = math.inf
        if group and tiles + size > PACKED_TILES:
            yield group
            group = []
            tiles = 0
        group.append(bag)
        tiles += size
    yield group


def _augmented(
    model: Model, bags: Sequence[Bag], first: Sample, seed: int, settings: TrainSettings
) -> tuple[Tensor, Tensor]:
    """Return one training pass's logits, and all that is added to their loss."""
    torch.default_generator.manual_seed(seed)
    if model.device.type != "cpu":
        torch.get_device_module(model.device).manual_seed(seed)
    thinned = [_thinned(bag, settings) for bag in bags]
    logits, extra = _forward(model, thinned, model.objective.class_index(first), settings)
    return logits, extra + model.objective.penalty(logits, settings)


def tiles_kept(tiles: int, tile_dropout: float, recurring_sizes: bool) -> int:
    """Return how many of a bag's tiles a training step sees."""
    keep = max(round(tiles * (1 - tile_dropout)), FEWEST_TILES)
    if recurring_sizes and FEWEST_FOR_BFLOAT16 < keep < tiles:
        keep -= keep % SIZE_STEP
    return keep


def _thinned(bag: Bag, settings: TrainSettings) -> Bag:
    """Apply tile dropout."""
    tiles = len(bag.features)
    keep = tiles_kept(tiles, settings.tile_dropout, recurring_sizes=bool(settings.bfloat16))
    return bag.take(torch.randperm(tiles)[:keep].sort().values.numpy()) if keep < tiles else bag


def _forward(model: Model, bags: Sequence[Bag], label: int | None, settings: TrainSettings) -> tuple[Tensor, Tensor]:
    """Return logits [bags, outputs], and the network's own mean loss. No network that packs bags reads `label`."""
    sizes = [len(bag.features) for bag in bags]
    network = model.network
    half = bool(settings.bfloat16) and sum(sizes) >= FEWEST_FOR_BFLOAT16 and trains_in_bfloat16(model)
    dtype = torch.bfloat16 if half else torch.float32
    features, cells = zip(*(model.inputs(bag, dtype) for bag in bags), strict=True)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=half):
        if len(bags) > 1:
            output = network.forward_many(torch.cat(features), sizes, cells)
            return output.logits, output.aux_loss
        output = network(features[0], cells[0], label)
        return output.logits[None], output.aux_loss
