"""The contract of an aggregator, and the network that joins one to a task's head.

An aggregator is a plain `torch.nn.Module`, built as `Pool(in_dim, **options)`, with an attribute `width`.
`forward(features, cells)` takes a non-empty bag [N,D] and its distinct grid cells [N,2] (x, y) or None, sorted by row
and column. It returns the embedding [width] and attention [N], which in a built-in one is non-negative and sums to 1.
It may add:

    a third result     a scalar loss or None, added to the task's
    order(cells)       the permutation in which it wants the tiles
    branch_ends        patterns of the names of the layers that write into a residual stream
    mixer_ends         those of them that bring in the layout of the tiles
    pooling_layers     its last layers, if they pool normalised tiles and so saturate easily
    hard_negatives     True if it should train on the tiles that it favours itself, beside a search's witnesses
    backend            what computes it on its present device, if not "torch"
    packs              True if `forward` and `with_logits` take `pack=`: see `Network.forward_many`
    takes_bfloat16     True if it trains soundly under autocast
    with_logits(...)   its own way to the logits: see `OwnLogits`

Parameters that set a time scale are stored flat, so that weight decay, which is for matrices, spares them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.layers.neighbours import raster_order
from wsi_pipeline.stages.aggregate.layers.pack import Pack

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


class Floor(nn.Module):
    """A linear model of a bag's mean tile, which has a `share` in a network's logits.

    Under discrete survival it gives one risk, which shifts the hazards of all time bins alike.
    """

    weight: Tensor
    bias: Tensor
    share: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, share: float) -> None:
        super().__init__()
        self.register_buffer("weight", weight.clone())
        self.register_buffer("bias", bias.clone())
        self.register_buffer("share", torch.tensor(float(share)))

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        return (1 - self.share) * logits + self.share * F.linear(features.mean(0), self.weight, self.bias)


class Network(nn.Module):
    """An aggregator under a task's head. It sorts the tiles, so that their stored order cannot matter.

    Args:
        kind: The aggregator's class.
        options: Its keywords.
        in_dim: The width of the features.
        outputs: The number of logits.
        make_head: Builds the task's head.
        zscore: Whether to standardise each tile's own features first.
    """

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
        self.floor: Floor | None = None
        if hasattr(kind, "with_logits"):
            self.aggregator = kind(in_dim, outputs, make_head, **options)
        else:
            self.aggregator = kind(in_dim, **options)
            self.head = make_head(self.aggregator.width, outputs)

    @property
    def backend(self) -> str:
        return getattr(self.aggregator, "backend", "torch")

    @property
    def packs(self) -> bool:
        return getattr(self.aggregator, "packs", False) is True

    @property
    def takes_bfloat16(self) -> bool:
        return getattr(self.aggregator, "takes_bfloat16", False) is True

    @property
    def hard_negatives(self) -> bool:
        return getattr(self.aggregator, "hard_negatives", False) is True

    def head_parameters(self) -> Iterator[nn.Parameter]:
        return (self.aggregator.head if self.head is None else self.head).parameters()

    def branch_end_parameters(self) -> list[nn.Parameter]:
        return self._parameters_of("branch_ends")

    def mixer_end_parameters(self) -> list[nn.Parameter]:
        return self._parameters_of("mixer_ends")

    def pooling_parameters(self) -> list[nn.Parameter]:
        """Return the weights of the declared `pooling_layers`, and with them the head's."""
        pooling = self._parameters_of("pooling_layers")
        return [*pooling, *self.head_parameters()] if pooling else []

    def _parameters_of(self, declared: str) -> list[nn.Parameter]:
        """Return the weights of the layers that the aggregator lists under the attribute `declared`."""
        named = self.aggregator.named_parameters()
        ends = getattr(self.aggregator, declared, ())
        return [value for name, value in named if any(fnmatch(name, f"{layer}.*") for layer in ends)]

    def blend_with(self, weight: Tensor, bias: Tensor, share: float) -> None:
        """Give a `Floor` its share in the logits. This comes after training, so `forward_many` leaves it out."""
        self.floor = Floor(weight, bias, share)

    def forward(self, features: Tensor, cells: Tensor | None = None, label: int | None = None) -> Output:
        """Evaluate one bag, with attention in the caller's order. `label` is for training a classifier."""
        result = self._unblended(features, cells, label)
        return result if self.floor is None else result._replace(logits=self.floor(features, result.logits))

    def _unblended(self, features: Tensor, cells: Tensor | None, label: int | None) -> Output:
        if self.zscore:
            features = F.layer_norm(features, features.shape[1:])
        if cells is None:
            return self._in_order(features, None, label)
        order = self._order(cells)
        if order.is_cpu and bool((order[1:] > order[:-1]).all()):  # Spares a copy. A GPU would have to be waited for.
            return self._in_order(features, cells, label)
        result = self._in_order(features[order], cells[order], label)
        return result._replace(attention=torch.empty_like(result.attention).index_copy_(0, order, result.attention))

    def forward_many(self, features: Tensor, sizes: Sequence[int], cells: Sequence[Tensor | None]) -> Output:
        """Take bags laid end to end. The embedding and logits have a row a bag, and the extra loss is their mean.

        Its attention is not for use: each aggregator returns it in whatever shape it had.
        """
        if self.zscore:
            features = F.layer_norm(features, features.shape[1:])
        if any(own is not None for own in cells):
            bags = list(features.split(list(sizes)))
            cells = list(cells)
            for index, own in enumerate(cells):
                if own is not None:
                    order = self._order(own)
                    bags[index] = bags[index][order]
                    cells[index] = own[order]
            features = torch.cat(bags)
        return self._in_order(features, None, None, pack=Pack(sizes, cells, features.device))

    def _order(self, cells: Tensor) -> Tensor:
        return getattr(self.aggregator, "order", raster_order)(cells)

    def _in_order(self, features: Tensor, cells: Tensor | None, label: int | None, **pack: Pack) -> Output:
        if self.head is None:
            return self.aggregator.with_logits(features, cells, label, **pack)
        embedding, attention, *loss = self.aggregator(features, cells, **pack)
        with torch.autocast(features.device.type, enabled=False):
            return output(embedding, self.head(embedding), attention, *loss)
