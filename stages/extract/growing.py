"""A store that fills a chunk at a time, with rows that the encoder gives and rows that earlier stores hold."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.extract.store import CHUNK_ROWS, Layout, SlideFeatures, StoreWriter

TOUCHED_BY_ONE = 4  # One corrupt stored tile can lie under four tiles, and never fails a slide alone.


class TooDamaged(SlideError):
    """Too many of a slide's tiles touch corrupt data."""


class GrowingStore:
    """The first `done` tiles are written, or are among the `damaged`. `lacking` marks those with no features yet."""

    def __init__(self, path: Path, coords: np.ndarray, max_damage: float) -> None:
        self.path, self.coords, self._max_damage = path, coords, max_damage
        self.done, self.damaged, self.lacking = 0, set[int](), np.ones(len(coords), bool)
        self._waiting: dict[int, np.ndarray] = {}
        self._writer: StoreWriter | None = None

    @property
    def rows(self) -> int:
        return self.done - sum(index < self.done for index in self.damaged)

    def resume(self, done: int, damaged: Sequence[int]) -> bool:
        """Go on from an earlier attempt, if its rows are sound."""
        try:
            writer = StoreWriter(self.path)
        except (ValueError, KeyError, TypeError, FileNotFoundError):
            return False
        if sound := writer.holds(done - sum(index < done for index in damaged)):
            self._writer, self.done, self.damaged = writer, done, set(damaged)
            self.lacking[:done] = False
        return sound

    def borrow(self, earlier: SlideFeatures, damaged_coords: Sequence[Sequence[int]]) -> bool:
        """Take what a store of the same pixels and encoder knows of the lacking tiles. Tell if that was anything."""
        assert earlier.coords is not None
        wanted = {(x, y): index for index, (x, y) in enumerate(self.coords.tolist()) if self.lacking[index]}
        rows = {wanted[x, y]: row for row, (x, y) in enumerate(earlier.coords.tolist()) if (x, y) in wanted}
        damaged = [wanted[x, y] for x, y in damaged_coords if (x, y) in wanted]
        self.add(list(rows), earlier.features[list(rows.values())], damaged)
        return bool(rows or damaged)

    def add(self, indices: Sequence[int], features: np.ndarray, damaged: Sequence[int]) -> None:
        """Take the rows of these tiles, unless they are known already."""
        self.damaged.update(index for index in damaged if self.lacking[index])
        self._waiting |= {index: row for index, row in zip(indices, features, strict=True) if self.lacking[index]}
        self.lacking[[*indices, *damaged]] = False
        lost, total, limit = len(self.damaged), len(self.coords), self._max_damage
        if lost > max(limit * total, TOUCHED_BY_ONE * (limit > 0)) or lost == total:
            raise TooDamaged(
                f"at least {lost} of its {total} tiles touch corrupt data, over the limit of {limit:.0%}. "
                "Copy or scan it again, or raise --set extract.max_damage."
            )

    def flush(self) -> bool:
        """Write each next chunk of tiles that is complete, and tell whether there was any."""
        before = self.done
        while (tiles := range(self.done, len(self.coords))[:CHUNK_ROWS]) and not self.lacking[tiles].any():
            rows = {index: self._waiting.pop(index, None) for index in tiles}
            if sound := [row for index, row in rows.items() if row is not None and index not in self.damaged]:
                self._writer = self._writer or StoreWriter.create(self.path, len(self.coords), len(sound[0]))
                self._writer.write(self.rows, np.stack(sound))
            self.done = tiles.stop
        return self.done > before

    def finish(self) -> Layout:
        self.flush()
        assert self._writer and self.done == len(self.coords)
        return self._writer.finish(self.rows, np.delete(self.coords, sorted(self.damaged), axis=0))
