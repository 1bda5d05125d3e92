"""Bags of features: held in memory while they fit, streamed ahead of the model when they don't."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from wsi_pipeline.stages.aggregate.grid import grid_cells, side_by_side, square_cells
from wsi_pipeline.stages.extract.store import SlideFeatures

READ_AHEAD = 4


@dataclass(frozen=True)
class Bag:
    """Features [N, D] and, where known, grid cells [N, 2]. In training on a GPU they are tensors there."""

    features: np.ndarray
    cells: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Bag":
        """Return the bag of these tiles alone."""
        return Bag(self.features[rows], None if self.cells is None else self.cells[rows])


def join_slides(slides: Sequence[SlideFeatures]) -> Bag:
    """Make one bag of a slide, or of a patient's slides, keeping the tiles in the order given."""
    if len(slides) == 1 and slides[0].coords is None:
        return Bag(slides[0].features)
    cells = [
        square_cells(len(slide.features)) if slide.coords is None else grid_cells(slide.coords, slide.footprint)
        for slide in slides
    ]
    return Bag(np.concatenate([slide.features for slide in slides]), side_by_side(cells))


def centre_and_gain(means: np.ndarray, within: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return what gives each channel zero mean and unit variance, from each bag's means and variances [bags, D]."""
    variance = within.mean(0, dtype=np.float64) + means.var(0, dtype=np.float64)
    # A channel that is nearly dead in training must not explode when a new slide wakes it.
    gain = (variance + 1e-2 * variance.mean() + 1e-12) ** -0.5
    return means.mean(0, dtype=np.float64).astype(np.float32), gain.astype(np.float32)


class Bags:
    """A cohort's bags by index. Each is loaded once if the memory budget has room for it.

    The first to be loaded are the ones that stay. Every epoch reads them all, so evicting any would gain nothing.
    """

    def __init__(self, load: Callable[[int], Bag], budget_bytes: float = float("inf")) -> None:
        self._load = load
        self._room = budget_bytes
        self._held: dict[int, Bag] = {}

    def stream(self, indices: Iterable[int]) -> Iterator[Bag]:
        """Yield the bags in order, loading the next few in the background."""
        with ThreadPoolExecutor(2) as pool:
            ahead: deque[tuple[int, Bag | Future[Bag]]] = deque()
            for index in indices:
                ahead.append((index, self._held.get(index) or pool.submit(self._load, index)))
                if len(ahead) > READ_AHEAD:
                    yield self._collect(*ahead.popleft())
            while ahead:
                yield self._collect(*ahead.popleft())

    def converted(self, convert: Callable[[Bag], Bag], budget_bytes: float) -> "Bags":
        """Return these bags in another form, with a budget of its own."""

        def load(index: int) -> Bag:
            return convert(self._collect(index, self._held.get(index) or self._load(index)))

        return Bags(load, budget_bytes)

    def _collect(self, index: int, pending: Bag | Future[Bag]) -> Bag:
        bag = pending if isinstance(pending, Bag) else pending.result()
        if index not in self._held and bag.features.nbytes <= self._room:
            self._held[index] = bag
            self._room -= bag.features.nbytes
        return bag
