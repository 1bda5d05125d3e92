"""Feature scaling, fitted on training bags alone and saved with the model."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.bags import Bag


class Scaler(nn.Module):
    """Centres each channel and gives it unit variance, so that one learning rate suits every encoder."""

    mean: Tensor
    gain: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean).mul_(self.gain)

    def fit(self, bags: Iterable[Bag]) -> None:
        """Give each bag equal weight, so that large slides do not dominate."""
        moments = [torch.var_mean(torch.from_numpy(bag.features).float(), 0, correction=0) for bag in bags]
        within, means = (torch.stack(part).double() for part in zip(*moments, strict=True))
        variance = within.mean(0) + means.var(0, correction=0)
        self.mean.copy_(means.mean(0))
        # A channel that is nearly dead in training must not explode when a new slide wakes it.
        self.gain.copy_((variance + 1e-2 * variance.mean() + 1e-12).rsqrt())
