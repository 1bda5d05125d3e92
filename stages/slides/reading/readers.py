"""Slides read in processes of their own.

Reading then scales with the cores whatever the codec (Pillow holds the GIL for JPEG 2000), and a library that
crashes or hangs on a file takes down that slide alone. Readers never import torch.
"""

import mmap
import os
import queue
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, Literal, TypeVar

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.common.processes import Child, ChildDied
from wsi_pipeline.stages.slides.remote.location import Location

ATTEMPTS = 2
SHARED_TILE_BYTES = 64 << 20

Answer = TypeVar("Answer")
Alive = Callable[[], None]


@dataclass(frozen=True)
class TileSource:
    """A slide's tiles of one footprint. They arrive `side` pixels wide, from the plane that the last three describe."""

    path: Location
    footprint: int
    token: bytes
    side: int
    method: str
    level: int
    reduction: int


class ReaderPool:
    """Up to `size` processes, started as they are needed. Any thread may use them."""

    def __init__(self, size: int, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self._shared_tiles = _memory_file()
        self._shared_tiles.truncate(SHARED_TILE_BYTES)
        self._readers = [_Reader(self._shared_tiles) for _ in range(size)]
        self._idle: queue.LifoQueue[_Reader] = queue.LifoQueue()  # The last one used has the slide open.
        for reader in self._readers:
            self._idle.put(reader)

    def call(self, function: Callable[..., Answer], *arguments: Any, alive: Alive = lambda: None) -> Answer:
        """Return `function(*arguments, alive)`, from a reader. It must call `alive` more often than it may stall."""
        with self._borrowed() as reader:
            return self._ask(reader, (function, arguments), alive)

    def source(self, path: Location, footprint: int, tile_size: int, read: Literal["exact", "fast"]) -> TileSource:
        with self._borrowed() as reader:
            return self._ask(reader, ("choose", (path, footprint, tile_size, read)))

    @contextmanager
    def tiles(self, source: TileSource, corners: Sequence[Sequence[int]]) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Lend the pixels [tiles, side, side, 3], and give the positions of those that touch corrupt data."""
        shape = (len(corners), source.side, source.side, 3)
        with self._borrowed() as reader:
            memory = reader.memory(int(np.prod(shape)))
            yield np.ndarray(shape, np.uint8, memory), self._ask(reader, ("read", (source, corners)))

    def close(self) -> None:
        for reader in self._readers:
            if reader.child:
                reader.child.kill()

    @contextmanager
    def _borrowed(self) -> Iterator["_Reader"]:
        reader = self._idle.get()
        try:
            yield reader
        finally:
            self._idle.put(reader)

    def _ask(self, reader: "_Reader", request: tuple[Any, Any], alive: Alive = lambda: None) -> Any:
        for _ in range(ATTEMPTS):
            child, reader.child = reader.child or reader.start(), None  # One left in mid-answer is never used again.
            try:
                child.send(request)
                while (message := child.receive(self._stall_seconds))[0] == "alive":
                    alive()
            except ChildDied as death:
                cause = str(death)
                continue
            reader.child = child
            if message[0] == "error":
                raise message[1]
            return message[1]
        raise SlideError(f"its reader {cause}. The file may be damaged: open it in a viewer.")


class _Reader:
    def __init__(self, shared_tiles: IO[bytes]) -> None:
        self._files = (_memory_file(), shared_tiles)
        self._memory: mmap.mmap | None = None
        self.child: Child | None = None

    def start(self) -> Child:
        return Child("wsi_pipeline.stages.slides.reading.reader_process", [file.fileno() for file in self._files])

    def memory(self, size: int) -> mmap.mmap:
        if self._memory is None or len(self._memory) < size:
            self._files[0].truncate(size)
            self._memory = mmap.mmap(self._files[0].fileno(), size)
        return self._memory


def _memory_file() -> IO[bytes]:
    """Return memory that has no name: it needs no room in /dev/shm, and a killed job leaves none behind."""
    return os.fdopen(os.memfd_create("tiles"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
