"""The contract that every aggregator meets."""

from abc import ABC, abstractmethod
from fnmatch import fnmatch
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.networks.grid import raster_order
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings


class Output(NamedTuple):
    """What a network makes of one bag of N tiles."""

    embedding: Tensor  # [E]
    logits: Tensor  # [C]
    attention: Tensor  # [N], non-negative, sums to 1, carries no gradient
    aux_loss: Tensor  # scalar, to be added to the task's loss


def output(embedding: Tensor, logits: Tensor, attention: Tensor, aux_loss: Tensor | None = None) -> Output:
    """Make an `Output`, whose auxiliary loss is zero unless given."""
    return Output(embedding, logits, attention.detach(), logits.new_zeros(()) if aux_loss is None else aux_loss)


class Aggregator(nn.Module, ABC):
    """A network over one bag. The bag must be non-empty and finite, and its cells distinct.

    Parameters that set a time scale are stored flat, so that weight decay, which is for matrices, spares them.
    """

    head: nn.Linear
    branch_ends: ClassVar[tuple[str, ...]] = ()
    """Patterns of the names of the layers that write into a residual stream."""

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self.zscore = settings.zscore

    @property
    def backend(self) -> str:
        """What computes the network on its present device: "torch" or "fla"."""
        return "torch"

    def branch_end_parameters(self) -> list[nn.Parameter]:
        named = self.named_parameters()
        return [value for name, value in named if any(fnmatch(name, f"{layer}.*") for layer in self.branch_ends)]

    def forward(self, features: Tensor, cells: Tensor | None = None, label: int | None = None) -> Output:
        """Aggregate `features` [N,D] that lie at the grid `cells` [N,2], x then y.

        `label` is the bag's class, given only when training a classifier. Attention is in the caller's order.
        """
        if self.zscore:
            features = F.layer_norm(features, features.shape[1:])
        if cells is None:
            return self.aggregate(features, None, label)
        order = self.order(cells)
        if bool((order[1:] > order[:-1]).all()):  # spares a copy of the bag
            return self.aggregate(features, cells, label)
        result = self.aggregate(features[order], cells[order], label)
        return result._replace(attention=torch.empty_like(result.attention).index_copy_(0, order, result.attention))

    def order(self, cells: Tensor) -> Tensor:
        """Return the order in which the network reads tiles, so that storage order cannot matter."""
        return raster_order(cells)

    @abstractmethod
    def aggregate(self, features: Tensor, cells: Tensor | None, label: int | None) -> Output:
        """Do the work of `forward` on tiles that are already in the network's order."""
