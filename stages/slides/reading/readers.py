"""A pool of processes that read slides.

Reading then scales with the cores whatever the codec (Pillow holds the GIL for JPEG 2000), and a library that
crashes or hangs on a file takes down that slide alone. Readers never import torch.
"""

import math
import mmap
import os
import queue
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any, Literal, NamedTuple, TypeVar

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.common.processes import Child, ChildDied
from wsi_pipeline.stages.slides.reading.reduced_decode import ReducedDecode
from wsi_pipeline.stages.slides.remote.location import Location, Remote
from wsi_pipeline.stages.slides.remote.scratch import ScratchFolder

ATTEMPTS = 2
SHARED_TILE_BYTES = 64 << 20

Answer = TypeVar("Answer")
Alive = Callable[[], None]


@dataclass(frozen=True)
class TileSource:
    """A slide's tiles of one footprint, as every reader of a pool can open them.

    Attributes:
        path: the slide, or its temporary copy, which lasts as long as this object.
        footprint: a tile's side in pixels of level 0.
        colour: "icc" if the tiles are converted to sRGB.
        token: tells this source's decoded tiles from others in the memory that readers share.
        side: a tile's side as it arrives.
        method, level, reduction: those of the plane that is read.
        decode: how the tiles were reduced, if they are exact only after a resize that is matched to that.
        warnings: what the user should know about the tiles.
    """

    path: Location
    footprint: int
    colour: Literal["icc"] | None
    token: bytes
    side: int
    method: str
    level: int
    reduction: int
    decode: ReducedDecode | None
    warnings: tuple[str, ...]


class Request(NamedTuple):
    """What a reader is asked: to call a function, or the method of its `TileServer` with this name."""

    action: Callable[..., Any] | str
    arguments: tuple[Any, ...]


class Reply(NamedTuple):
    """What a reader sends back: any number of signs of life, and then an answer or an error."""

    kind: Literal["alive", "answer", "error"]
    value: Any = None


class ReaderPool:
    """Up to `size` reader processes, started as they are needed. Any thread may use them.

    A reader that is silent for `stall_seconds` is killed.
    """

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
            return self._ask(reader, Request(function, arguments), alive)

    def source(
        self,
        path: Location,
        footprint: int,
        tile_size: int,
        read: Literal["exact", "fast"],
        colour: Literal["icc"] | None = None,
        encoder_side: int | None = None,
    ) -> TileSource:
        """Choose how to read a slide's tiles, as `open_tiles` does. A slide that must be copied is copied once.

        With `encoder_side`, the largest size to which they will be resized, an exact read may be a reduced decode.
        """
        with ExitStack() as resources, self._borrowed() as reader:
            scratch = resources.enter_context(ScratchFolder()).path if isinstance(path, Remote) else None
            source = self._ask(
                reader, Request("choose", (path, scratch, footprint, tile_size, read, colour, encoder_side))
            )
            weakref.finalize(source, resources.pop_all().close)
        return source

    @contextmanager
    def tiles(self, source: TileSource, corners: Sequence[Sequence[int]]) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Lend the pixels [tiles, side, side, 3], and give the positions of those that touch corrupt data."""
        shape = (len(corners), source.side, source.side, 3)
        with self._borrowed() as reader:
            memory = reader.memory(math.prod(shape))
            damaged = self._ask(reader, Request("read", (source, corners)))
            yield np.ndarray(shape, np.uint8, memory), damaged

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

    def _ask(self, reader: "_Reader", request: Request, alive: Alive = lambda: None) -> Any:
        for _ in range(ATTEMPTS):
            child = reader.child or reader.start()
            reader.child = None  # until it has answered: one that is left in mid-answer is never used again
            try:
                child.send(request)
                while (reply := child.receive(self._stall_seconds)).kind == "alive":
                    alive()
            except ChildDied as death:
                cause = str(death)
                continue
            reader.child = child
            if reply.kind == "error":
                raise reply.value
            return reply.value
        raise SlideError(f"its reader {cause}. The file may be damaged: open it in a viewer.")


class _Reader:
    """One place in the pool: its process, if that runs, and the memory through which it hands over pixels."""

    def __init__(self, shared_tiles: IO[bytes]) -> None:
        self._pixels = _memory_file()
        self._shared_tiles = shared_tiles
        self._memory: mmap.mmap | None = None
        self.child: Child | None = None

    def start(self) -> Child:
        files = [self._pixels.fileno(), self._shared_tiles.fileno()]
        return Child("wsi_pipeline.stages.slides.reading.reader_process", files)

    def memory(self, size: int) -> mmap.mmap:
        if self._memory is None or len(self._memory) < size:
            self._pixels.truncate(size)
            self._memory = mmap.mmap(self._pixels.fileno(), size)
        return self._memory


def _memory_file() -> IO[bytes]:
    """Return memory that has no name: it needs no room in /dev/shm, and a killed job leaves none behind."""
    return os.fdopen(os.memfd_create("tiles"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
