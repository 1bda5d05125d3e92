"""Choosing the few tiles that are shown for a pattern or a selection, as the slides go by."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

SHOWN = 8
CANDIDATES = 5 * SHOWN


class ShownTile(NamedTuple):
    """A tile, by its corner in level-0 pixels."""

    slide: str
    x: int
    y: int


class Galleries:
    """The best tiles so far, under each of some titles."""

    def __init__(self, titles: Iterable[str]) -> None:
        self._best: dict[str, list[tuple[float, ShownTile]]] = {title: [] for title in titles}

    def offer(self, title: str, slide: str, coords: np.ndarray | None, belongs: np.ndarray, ranks: np.ndarray) -> None:
        """Consider those of a slide's tiles that `belongs` marks. Lower `ranks` are better."""
        if coords is None:
            return
        rows = np.flatnonzero(belongs)
        rows = rows[np.argsort(ranks[rows], kind="stable")[:CANDIDATES]]
        offered = [(float(ranks[row]), ShownTile(slide, *coords[row].tolist())) for row in rows]
        self._best[title] = sorted([*self._best[title], *offered])[:CANDIDATES]

    def chosen(self) -> dict[str, list[ShownTile]]:
        """Return the tiles to show. The slides take turns, so that one does not stand for a whole cohort."""
        galleries = {}
        for title, best in self._best.items():
            taken = Counter[str]()
            in_turns = []
            for rank, tile in best:
                in_turns.append((taken[tile.slide], rank, tile))
                taken[tile.slide] += 1
            galleries[title] = [tile for _, _, tile in sorted(in_turns)[:SHOWN]]
        return galleries
