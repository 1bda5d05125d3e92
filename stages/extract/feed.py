"""Tiles to features without a pause, from one slide straight into the next, in bounded memory."""

import math
import queue
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor

from wsi_pipeline.stages.extract.encoder import Encoder, resize_tiles
from wsi_pipeline.stages.extract.encoders.backbones import load_backbone
from wsi_pipeline.stages.extract.encoders.catalogue import Preprocessing
from wsi_pipeline.stages.extract.encoders.weights import Weights
from wsi_pipeline.stages.extract.focus import tile_focus
from wsi_pipeline.stages.extract.matched_resize import ReducedTiles
from wsi_pipeline.stages.extract.settings import ExtractSettings
from wsi_pipeline.stages.extract.stain import restain
from wsi_pipeline.stages.slides.reading.readers import ReaderPool, TileSource

CPU_BATCH = 8
ACCELERATOR_BATCH = 64
PIECE = 8  # tiles of an accelerator's batch that one reader reads at a time

Form = Preprocessing | None
"""How tiles are handed to an encoder: resized for it, or as they were read."""


@dataclass
class Batch:
    """The features of tiles `start` to `stop` of those that were asked for.

    Attributes:
        damaged: The indices of the tiles that touch corrupt data.
        features: By encoder, a row for each tile, damaged or not.
        focus: By the index of a tile, its focus, if that was asked for.
        seconds: How much longer the feed ran for this batch.
        reading_seconds: With an accelerator, the part of `seconds` in which it waited. On the CPU, the time that the
            batch's thread spent reading.
        encoding_seconds: With an accelerator, the part in which it was busy. On the CPU, the thread's time encoding.
    """

    start: int
    stop: int
    damaged: list[int] = field(default_factory=list)
    features: dict[int, np.ndarray] = field(default_factory=dict)
    focus: dict[int, float] = field(default_factory=dict)
    seconds: float = 0.0
    reading_seconds: float = 0.0
    encoding_seconds: float = 0.0


@dataclass
class _Passage:
    """A batch on its way through the feed.

    Attributes:
        forms: By encoder, how it takes its tiles.
        buffers: Reused memory, of which `images` are views.
        reduced: How to resize its tiles, if they are from a reduced decode.
        results: By encoder, what waits for its features.
    """

    batch: Batch
    forms: dict[int, Form]
    buffers: dict[Form, Tensor]
    images: dict[Form, Tensor]
    stain: np.ndarray | None
    focus_side: int | None
    reduced: ReducedTiles | None
    results: dict[int, Callable[[], np.ndarray]] = field(default_factory=dict)
    launched: float = 0.0


class Feed:
    """One worker's encoders, shared by the slides that it has in hand. Slides take their turns in order.

    A dispatcher hands out pieces to as many threads as there are cores, each of which drives a reader process. On the
    CPU that thread then encodes its piece: a core for each batch beats all cores on one. With an accelerator, the
    pieces fill a pinned buffer, a thread queues each full one on the device, and another waits for the results.
    Whoever iterates over the batches, and stores them, holds none of this up.
    """

    def __init__(self, encoders: Sequence[Encoder], readers: ReaderPool, cores: int, batch_size: int | None) -> None:
        self.encoders = encoders
        self.readers = readers
        self.largest_input = max(encoder.preprocessing.resize for encoder in encoders)
        self.accelerated = encoders[0].accelerated
        self._batch_size = batch_size or (ACCELERATOR_BATCH if self.accelerated else CPU_BATCH)
        # Threads keep their initializer for life. A method of ours would keep the encoders' memory with it.
        pool = partial(ThreadPoolExecutor, initializer=_prepare_thread, initargs=(encoders[0].device,))
        self._dispatcher = pool(1)
        self._launcher = pool(1)
        self._collector = pool(1)
        self._lanes = pool(cores)
        self._free: queue.SimpleQueue[dict[Form, Tensor]] = queue.SimpleQueue()
        for _ in range(self._buffer_count(cores)):
            self._free.put({})
        self._last_done = time.monotonic()

    def batches(
        self,
        source: TileSource,
        coords: np.ndarray,
        wanted: Mapping[int, np.ndarray],
        since: float,
        stain: np.ndarray | None = None,
        focus_side: int | None = None,
    ) -> Generator[Batch, None, None]:
        """Read each tile of a slide once, and yield its features in order.

        Args:
            source: The slide.
            coords: The tiles' corners, [tiles, 2].
            wanted: A mask of the tiles for each encoder that has any to do.
            since: A monotonic time. Time in which the feed stood idle after it counts against this slide.
            stain: The matrix that normalises the slide's colours.
            focus_side: The size at which to measure each tile's focus.
        """
        ahead: queue.SimpleQueue[Future[Batch] | None] = queue.SimpleQueue()
        abandoned = threading.Event()
        size = self._batch_size

        def dispatch() -> None:
            try:
                for start in range(0, len(coords), size):
                    if abandoned.is_set():
                        return
                    batch = Batch(start, min(start + size, len(coords)))
                    due = [index for index, mask in wanted.items() if mask[start : batch.stop].any()]
                    corners = coords[start : batch.stop].tolist()
                    ahead.put(self._begin(source, corners, batch, due, since, stain, focus_side))
            finally:
                ahead.put(None)

        dispatching = self._dispatcher.submit(dispatch)
        try:
            while coming := ahead.get():
                yield coming.result()
            dispatching.result()
        finally:
            abandoned.set()

    def _buffer_count(self, cores: int) -> int:
        """Return enough for every reader to have work, while one batch is computed and the next is queued."""
        if not self.accelerated:
            return 2 * cores
        pieces = math.ceil(self._batch_size / PIECE)
        return math.ceil(2 * cores / pieces) + 3

    def _begin(
        self,
        source: TileSource,
        corners: list[list[int]],
        batch: Batch,
        due: list[int],
        since: float,
        stain: np.ndarray | None,
        focus_side: int | None,
    ) -> Future[Batch]:
        """Start reading and encoding a batch for the encoders that are `due`, once a buffer is free."""
        forms: dict[int, Form] = {}
        for index in due:
            encoder = self.encoders[index]
            resizes_itself = stain is None and encoder.resizes(source.side)
            forms[index] = None if resizes_itself else encoder.preprocessing
        buffers = self._free.get()
        try:
            images = {form: self._room(buffers, form, len(corners), source.side) for form in set(forms.values())}
        except BaseException:
            self._free.put(buffers)
            raise
        reduced = ReducedTiles(source.decode, corners) if source.decode else None
        passage = _Passage(batch, forms, buffers, images, stain, focus_side, reduced)
        if self.accelerated:
            firsts = range(0, len(corners), PIECE)
            pieces = [self._lanes.submit(self._read, passage, source, corners[at : at + PIECE], at) for at in firsts]
            work = self._launcher.submit(self._launch_when_read, passage, pieces)
        else:
            work = self._lanes.submit(self._read_and_encode, passage, source, corners)
        return self._collector.submit(self._collect, passage, work, since)

    def _room(self, buffers: dict[Form, Tensor], form: Form, tiles: int, read_side: int) -> Tensor:
        """Return room for so many tiles in a buffer, which grows if need be."""
        side = form.crop if form else read_side
        size = tiles * side * side * 3
        if form not in buffers or len(buffers[form]) < size:
            buffers[form] = torch.empty(size, dtype=torch.uint8, pin_memory=self.encoders[0].device.type == "cuda")
        return buffers[form][:size].view(tiles, side, side, 3)

    def _read(self, passage: _Passage, source: TileSource, corners: list[list[int]], first: int) -> None:
        resize = passage.reduced.part(first, len(corners)).resize if passage.reduced else resize_tiles
        with self.readers.tiles(source, corners) as (pixels, damaged):
            for form, images in passage.images.items():
                tiles = torch.from_numpy(pixels)
                images[first : first + len(corners)] = resize(tiles, form) if form else tiles
                if passage.stain is not None:
                    restain(images[first : first + len(corners)].numpy(), passage.stain)
            if passage.focus_side:
                for index, tile in enumerate(pixels, passage.batch.start + first):
                    passage.batch.focus[index] = tile_focus(tile, passage.focus_side)
        passage.batch.damaged.extend(passage.batch.start + first + position for position in damaged)

    def _launch(self, passage: _Passage) -> None:
        passage.launched = time.monotonic()
        for index, form in passage.forms.items():
            images = passage.images[form]
            passage.results[index] = self.encoders[index].start(images, form is not None, passage.reduced)

    def _launch_when_read(self, passage: _Passage, pieces: list[Future[None]]) -> None:
        wait(pieces)  # All of them, even after one has failed: the buffer is about to be reused.
        for piece in pieces:
            piece.result()
        self._launch(passage)

    def _read_and_encode(self, passage: _Passage, source: TileSource, corners: list[list[int]]) -> None:
        began = time.monotonic()
        self._read(passage, source, corners, 0)
        self._launch(passage)
        passage.batch.reading_seconds = passage.launched - began
        passage.batch.encoding_seconds = time.monotonic() - passage.launched

    def _collect(self, passage: _Passage, work: Future[None], since: float) -> Batch:
        batch = passage.batch
        try:
            work.result()
            batch.features = {index: result() for index, result in passage.results.items()}
        finally:
            self._free.put(passage.buffers)
        now = time.monotonic()
        batch.damaged.sort()
        batch.seconds = now - max(self._last_done, since)
        if self.accelerated:
            batch.encoding_seconds = now - max(self._last_done, passage.launched)
            batch.reading_seconds = batch.seconds - batch.encoding_seconds
        self._last_done = now
        return batch


def load_feed(
    weights: Sequence[Weights], settings: ExtractSettings, device: str, readers: ReaderPool, cores: int
) -> Feed:
    """Load and tune each encoder on the device, and return the feed that serves them."""
    torch.set_num_threads(cores)
    loaders = [partial(load_backbone, of_encoder) for of_encoder in weights]
    encoders = [Encoder(load, device, settings.precision, settings.compile) for load in loaders]
    return Feed(encoders, readers, cores, settings.batch_size)


def _prepare_thread(device: torch.device) -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    # Pinning memory opens a context on the thread's device, which would otherwise be another worker's GPU 0.
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
