"""Trying out an aggregator's training step on this machine's device."""

import copy
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.aggregate.grid import square_cells
from wsi_pipeline.stages.aggregate.model import Model
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.objective import Objective

TILES, WIDTH = 2500, 1024  # More than two of DeltaMIL's segments, and not a whole number of them.


@dataclass(frozen=True)
class AggregatorTrial:
    """Cosines are to the plain network on the CPU."""

    backend: str
    output_cosine: float
    gradient_cosine: float
    step_seconds: float


def try_aggregator(name: str, objective: Objective, device: str) -> AggregatorTrial:
    torch.manual_seed(0)
    plain = Model(NetworkSettings(aggregator=name), objective, WIDTH).eval()
    for parameter in plain.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)  # A weight that starts at zero would hide its path.
    bag = Bag(np.random.default_rng(0).normal(size=(TILES, WIDTH)).astype(np.float32), square_cells(TILES))
    tried = copy.deepcopy(plain).to(device)
    _step(tried, bag, torch.float32)
    began = time.monotonic()
    found = _step(tried, bag, torch.float32)
    seconds = time.monotonic() - began
    # On the CPU, float32 would be compared with itself.
    dtype = torch.float64 if device == "cpu" else torch.float32
    expected = _step(plain.to(dtype), bag, dtype)
    output, gradient = (float(torch.cosine_similarity(a, b, 0)) for a, b in zip(found, expected, strict=True))
    return AggregatorTrial(tried.network.backend, output, gradient, seconds)


def _step(model: Model, bag: Bag, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the bag's embedding, and the gradient of all weights with each tensor counting alike."""
    model.zero_grad()
    features, cells = model.inputs(bag)
    output = model.network(features.to(dtype), cells)
    (output.logits[0] + output.aux_loss).backward()
    gradients = [each.grad.flatten().double().cpu() for each in model.parameters() if each.grad is not None]
    floor = 1e-4 * max(each.norm() for each in gradients)  # What is zero but for rounding must not count.
    return output.embedding.detach().double().cpu(), torch.cat([each / (each.norm() + floor) for each in gradients])
