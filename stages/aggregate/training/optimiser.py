"""The optimiser, and the gains that make residual branches start small and move slowly.

A network then grows from its simple core only as far as the data allow.
"""

from collections.abc import Mapping
from itertools import product

import torch
from torch import nn

from wsi_pipeline.stages.aggregate.model import Model
from wsi_pipeline.stages.aggregate.settings import TrainSettings


def branch_gains(model: Model, settings: TrainSettings, placed: bool) -> dict[nn.Parameter, float]:
    """Return the gain of each weight that ends a branch. Only tiles that are `placed` have a layout to learn."""
    gains = dict.fromkeys(model.network.branch_end_parameters(), settings.branch_gain)
    if placed and settings.mixer_gain:
        gains |= dict.fromkeys(model.network.mixer_end_parameters(), max(settings.mixer_gain, settings.branch_gain))
    return gains


def make_optimiser(model: Model, settings: TrainSettings, gains: Mapping[nn.Parameter, float]) -> torch.optim.Optimizer:
    """Return the optimiser. Only matrices decay: biases and norms set scales and time constants."""
    pooling = set(model.network.pooling_parameters())
    groups = []  # Checkpoints number the weights in the order of these.
    for gain, matrices, pools in product((None, *sorted(set(gains.values()))), (False, True), (False, True)):
        weights = [
            weight
            for weight in model.parameters()
            if gains.get(weight) == gain and (weight.ndim > 1) == matrices and (weight in pooling) == pools
        ]
        rate = settings.learning_rate * (gain or 1)
        decay = settings.weight_decay if matrices else 0.0
        groups.append({"params": weights, "lr": rate, "weight_decay": decay, "gain": gain, "pools": pools})
    kind = torch.optim.AdamW if settings.optimiser == "adamw" else torch.optim.Adam
    return kind([group for group in groups if group["params"]], fused=True)
