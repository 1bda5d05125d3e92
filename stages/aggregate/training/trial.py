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
from wsi_pipeline.stages.aggregate.training.gradients import trains_in_bfloat16

TILES = 2500  # More than two of DeltaMIL's segments, and not a whole number of them.
WIDTH = 1024


@dataclass(frozen=True)
class AggregatorTrial:
    """How one training step went. Cosines are to the plain network on the CPU."""

    backend: str
    precision: str
    output_cosine: float
    gradient_cosine: float
    step_seconds: float


def try_aggregator(name: str, objective: Objective, device: str) -> AggregatorTrial:
    """Take a step on a slide-sized bag, in the precision that training uses on this device."""
    torch.manual_seed(0)
    plain = Model(NetworkSettings(aggregator=name), objective, WIDTH).eval()
    for parameter in plain.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)  # A weight that starts at zero would hide its path.
    bag = Bag(np.random.default_rng(0).normal(size=(TILES, WIDTH)).astype(np.float32), square_cells(TILES))
    tried = copy.deepcopy(plain).to(device)
    dtype = torch.bfloat16 if trains_in_bfloat16(tried) else torch.float32
    _step(tried, bag, dtype)  # The first step also compiles and allocates.
    began = time.monotonic()
    embedding, gradient = _step(tried, bag, dtype)
    seconds = time.monotonic() - began
    # On the CPU, float32 would be compared with itself.
    exact = torch.float64 if device == "cpu" and dtype == torch.float32 else torch.float32
    expected_embedding, expected_gradient = _step(plain.to(exact), bag, exact)
    return AggregatorTrial(
        backend=tried.network.backend,
        precision=str(dtype).removeprefix("torch."),
        output_cosine=float(torch.cosine_similarity(embedding, expected_embedding, 0)),
        gradient_cosine=float(torch.cosine_similarity(gradient, expected_gradient, 0)),
        step_seconds=seconds,
    )


def _step(model: Model, bag: Bag, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the bag's embedding, and the gradient of all weights with each tensor counting alike."""
    model.zero_grad()
    with torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        output = model.network(*model.inputs(bag, dtype))
    (output.logits[0] + output.aux_loss).backward()
    gradients = [weight.grad.flatten().cpu().double() for weight in model.parameters() if weight.grad is not None]
    floor = 1e-4 * max(gradient.norm() for gradient in gradients)  # What is zero but for rounding must not count.
    joined = torch.cat([gradient / (gradient.norm() + floor) for gradient in gradients])
    return output.embedding.detach().cpu().double(), joined
