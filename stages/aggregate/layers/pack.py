"""Small bags laid end to end, so that one pass serves them all. Alone, each would cost mostly overhead."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pack:
    """Where B bags lie among T rows. Nothing may pass from one bag to another."""

    sizes: Sequence[int]
    cells: Sequence[Tensor | None]
    device: torch.device

    @cached_property
    def owner(self) -> Tensor:
        """[T]: each row's bag."""
        return torch.repeat_interleave(torch.tensor(self.sizes)).to(self.device)

    def softmax(self, scores: Tensor) -> Tensor:
        """Turn `scores` [T] into weights [B,T] that sum to 1 over each bag's own rows."""
        own = self.owner == torch.arange(len(self.sizes), device=self.device)[:, None]
        return torch.where(own, scores, -torch.inf).softmax(1)

    def join_tables(self, tables: Sequence[Tensor]) -> Tensor:
        """Join each bag's table [K,N] of its own rows, in which N stands for none, into one [K,T] where T does."""
        joined = torch.cat(list(tables), 1)
        sizes = torch.tensor(self.sizes, device=self.device)
        starts = sizes.cumsum(0) - sizes
        return torch.where(joined == sizes[self.owner], len(self.owner), joined + starts[self.owner])

    def shelved(self, gap: int) -> tuple[Tensor, int, int]:
        """Lay the bags on shelves of one length, with `gap` free places after each, and none across two shelves.

        Return each row's place [T], counted along all shelves, and the shelves' number and length.
        """
        length = max(self.sizes) + gap
        filled: list[int] = []
        starts = [0] * len(self.sizes)
        for bag, size in sorted(enumerate(self.sizes), key=itemgetter(1), reverse=True):
            shelf = next((shelf for shelf, used in enumerate(filled) if used + size + gap <= length), len(filled))
            if shelf == len(filled):
                filled.append(0)
            starts[bag] = shelf * length + filled[shelf]
            filled[shelf] += size + gap
        places = [place for start, size in zip(starts, self.sizes, strict=True) for place in range(start, start + size)]
        return torch.tensor(places, device=self.device), len(filled), length
