"""Residual branches start small and move slowly, so a network grows from its simple core as the data allow."""

from collections.abc import Mapping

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
    """Biases, norms and DeltaMIL's retention bias set scales and time constants, and are spared weight decay."""
    # Checkpoints number the weights in the order of these groups.
    groups = [
        {
            "params": [p for p in model.parameters() if (gains.get(p), p.ndim > 1) == (gain, is_matrix)],
            "lr": settings.learning_rate * (gain or 1),
            "weight_decay": settings.weight_decay * is_matrix,
        }
        for gain in (None, *sorted(set(gains.values())))
        for is_matrix in (False, True)
    ]
    kind = torch.optim.AdamW if settings.optimiser == "adamw" else torch.optim.Adam
    return kind([group for group in groups if group["params"]], fused=True)
