"""The contract of an aggregator, and the network that joins one to a task's head.

An aggregator is a plain `torch.nn.Module`, built as `Pool(in_dim, **options)`, with an attribute `width`.
`forward(features, cells)` takes a non-empty bag [N,D] and its distinct grid cells [N,2] (x, y) or None, sorted by row
and column. It returns the embedding [width] and attention [N], which in a built-in one is non-negative and sums to 1.
It may add:

    a third result     a scalar loss or None, added to the task's
    order(cells)       the permutation in which it wants the tiles
    branch_ends        patterns of the names of the layers that write into a residual stream
    backend            what computes it on its present device, if not "torch"
    with_logits(...)   its own way to the logits: see `OwnLogits`

Parameters that set a time scale are stored flat, so that weight decay, which is for matrices, spares them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatch
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.networks.grid import raster_order

MakeHead = Callable[[int, int], nn.Module]
"""The task's head, from the embedding's width and the number of logits."""


class Output(NamedTuple):
    """What a network makes of one bag of N tiles."""

    embedding: Tensor  # [E]
    logits: Tensor  # [C]
    attention: Tensor  # [N], carries no gradient
    aux_loss: Tensor  # scalar, to be added to the task's loss


def output(embedding: Tensor, logits: Tensor, attention: Tensor, aux_loss: Tensor | None = None) -> Output:
    """Make an `Output`, whose auxiliary loss is zero unless given."""
    return Output(embedding, logits, attention.detach(), logits.new_zeros(()) if aux_loss is None else aux_loss)


class OwnLogits(nn.Module, ABC):
    """An aggregator that scores single tiles too. It is also given `outputs` and `make_head`, and keeps the `head`."""

    head: nn.Module

    @abstractmethod
    def with_logits(self, features: Tensor, cells: Tensor | None, label: int | None) -> Output:
        """`label` is the bag's class, given only when training a classifier."""

    def forward(self, features: Tensor, cells: Tensor | None) -> tuple[Tensor, Tensor]:
        result = self.with_logits(features, cells, None)
        return result.embedding, result.attention


class Network(nn.Module):
    """An aggregator under a task's head. It sorts the tiles, so that their stored order cannot matter."""

    def __init__(
        self,
        kind: Callable[..., nn.Module],
        options: Mapping[str, Any],
        in_dim: int,
        outputs: int,
        make_head: MakeHead = nn.Linear,
        zscore: bool = False,
    ) -> None:
        super().__init__()
        self.zscore = zscore
        self.aggregator: Any
        self.head: nn.Module | None = None
        if hasattr(kind, "with_logits"):
            self.aggregator = kind(in_dim, outputs, make_head, **options)
        else:
            self.aggregator = kind(in_dim, **options)
            self.head = make_head(self.aggregator.width, outputs)

    @property
    def backend(self) -> str:
        return getattr(self.aggregator, "backend", "torch")

    def head_parameters(self) -> Iterator[nn.Parameter]:
        return (self.aggregator.head if self.head is None else self.head).parameters()

    def branch_end_parameters(self) -> list[nn.Parameter]:
        named, ends = self.aggregator.named_parameters(), getattr(self.aggregator, "branch_ends", ())
        return [value for name, value in named if any(fnmatch(name, f"{layer}.*") for layer in ends)]

    def forward(self, features: Tensor, cells: Tensor | None = None, label: int | None = None) -> Output:
        """Attention comes back in the caller's order. `label` is given only when training a classifier."""
        if self.zscore:
            features = F.layer_norm(features, features.shape[1:])
        if cells is None:
            return self._in_order(features, None, label)
        order = getattr(self.aggregator, "order", raster_order)(cells)
        if bool((order[1:] > order[:-1]).all()):  # spares a copy of the bag
            return self._in_order(features, cells, label)
        result = self._in_order(features[order], cells[order], label)
        return result._replace(attention=torch.empty_like(result.attention).index_copy_(0, order, result.attention))

    def _in_order(self, features: Tensor, cells: Tensor | None, label: int | None) -> Output:
        if self.head is None:
            return self.aggregator.with_logits(features, cells, label)
        embedding, attention, *loss = self.aggregator(features, cells)
        return output(embedding, self.head(embedding), attention, *loss)
