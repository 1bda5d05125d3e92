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
    """A slide's store while it is being filled.

    Args:
        path: Its folder.
        coords: The corners of all the tiles that it is to hold, [tiles, 2].
        max_damage: The share of tiles that may be unreadable.

    Attributes:
        done: The count of leading tiles that are written, or are damaged and so never will be.
        damaged: The indices of unreadable tiles.
        lacking: Marks the tiles that have no features yet.
    """

    def __init__(self, path: Path, coords: np.ndarray, max_damage: float) -> None:
        self.path = path
        self.coords = coords
        self.done = 0
        self.damaged: set[int] = set()
        self.lacking = np.ones(len(coords), bool)
        self._max_damage = max_damage
        self._waiting: dict[int, np.ndarray] = {}
        self._writer: StoreWriter | None = None

    @property
    def rows(self) -> int:
        """The count of rows written so far."""
        return self.done - sum(index < self.done for index in self.damaged)

    def resume(self, done: int, damaged: Sequence[int]) -> bool:
        """Go on from an earlier attempt if its rows are sound, and tell whether they are."""
        try:
            writer = StoreWriter(self.path)
        except (ValueError, KeyError, TypeError, FileNotFoundError):
            return False
        if not writer.holds(done - sum(index < done for index in damaged)):
            return False
        self._writer = writer
        self.done = done
        self.damaged = set(damaged)
        self.lacking[:done] = False
        return True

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
        lost = len(self.damaged)
        total = len(self.coords)
        allowed = max(self._max_damage * total, TOUCHED_BY_ONE) if self._max_damage else 0
        if lost > allowed or lost == total:
            raise TooDamaged(
                f"at least {lost} of its {total} tiles touch corrupt data, over the limit of {self._max_damage:.0%}. "
                "Copy or scan it again, or raise --set extract.max_damage."
            )

    def flush(self) -> bool:
        """Write each next chunk of tiles that is complete, and tell whether there was any."""
        before = self.done
        while self.done < len(self.coords):
            chunk = range(self.done, min(self.done + CHUNK_ROWS, len(self.coords)))
            if self.lacking[chunk].any():
                break
            rows = {index: self._waiting.pop(index, None) for index in chunk}
            sound = [row for index, row in rows.items() if row is not None and index not in self.damaged]
            if sound:
                self._writer = self._writer or StoreWriter.create(self.path, len(self.coords), len(sound[0]))
                self._writer.write(self.rows, np.stack(sound))
            self.done = chunk.stop
        return self.done > before

    def finish(self) -> Layout:
        """Write the last rows, and the coordinates of the tiles that could be read."""
        self.flush()
        assert self._writer and self.done == len(self.coords)
        return self._writer.finish(self.rows, np.delete(self.coords, sorted(self.damaged), axis=0))
