"""Tiles to features without a pause, from one slide straight into the next, in bounded memory."""

import queue
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from wsi_pipeline.stages.extract.encoder import Encoder, resize_tiles
from wsi_pipeline.stages.extract.encoders.backbones import load_backbone
from wsi_pipeline.stages.extract.encoders.catalogue import Preprocessing
from wsi_pipeline.stages.extract.encoders.weights import Weights
from wsi_pipeline.stages.extract.settings import ExtractSettings
from wsi_pipeline.stages.extract.stain import restain
from wsi_pipeline.stages.slides.reading.readers import ReaderPool, TileSource

CPU_BATCH, ACCELERATOR_BATCH = 8, 64
PIECE = 8  # tiles of an accelerator's batch that one reader reads at a time

Form = Preprocessing | None
"""How tiles are handed to an encoder: resized for it, or as they were read."""


@dataclass
class Batch:
    """Tiles `start` to `stop` of those asked for. `features` has, by encoder, a row for each, `damaged` or not.

    `seconds` is how much longer the feed ran for this batch. With an accelerator, `encoding_seconds` is the part of
    that in which it was busy. On the CPU, where a thread does both, the two times are that thread's.
    """

    start: int
    stop: int
    damaged: list[int] = field(default_factory=list)
    features: dict[int, np.ndarray] = field(default_factory=dict)
    seconds: float = 0.0
    reading_seconds: float = 0.0
    encoding_seconds: float = 0.0


@dataclass
class _Passage:
    """A batch on its way through the feed."""

    batch: Batch
    forms: dict[int, Form]
    buffers: dict[Form, Tensor]
    images: dict[Form, Tensor]
    stain: np.ndarray | None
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
        self.encoders, self.readers, self.accelerated = encoders, readers, encoders[0].accelerated
        self._batch_size = batch_size or (ACCELERATOR_BATCH if self.accelerated else CPU_BATCH)
        self._dispatcher, self._launcher, self._collector, self._lanes = (
            ThreadPoolExecutor(threads, initializer=self._prepare_thread) for threads in (1, 1, 1, cores)
        )
        # Enough buffers for every reader to have work, while one batch is computed and the next is queued.
        pieces = -(-self._batch_size // PIECE) if self.accelerated else 1
        self._free: queue.SimpleQueue[dict[Form, Tensor]] = queue.SimpleQueue()
        for _ in range(-(-2 * cores // pieces) + 3 * self.accelerated):
            self._free.put({})
        self._last_done = time.monotonic()

    def batches(
        self,
        source: TileSource,
        coords: np.ndarray,
        wanted: Mapping[int, np.ndarray],
        since: float,
        stain: np.ndarray | None = None,
    ) -> Generator[Batch, None, None]:
        """Encode tiles from one read. `wanted` has a mask of them for each encoder that has any to do.

        Time in which the feed stood idle after `since` counts against this slide. `stain` normalises its colours.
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
                    ahead.put(self._begin(source, coords[start : batch.stop].tolist(), batch, due, since, stain))
            finally:
                ahead.put(None)

        dispatching = self._dispatcher.submit(dispatch)
        try:
            while coming := ahead.get():
                yield coming.result()
            dispatching.result()
        finally:
            abandoned.set()

    def _prepare_thread(self) -> None:
        torch.set_num_threads(1)
        # Pinning memory opens a context on the thread's device, which would otherwise be another worker's GPU 0.
        if (device := self.encoders[0].device).type == "cuda":
            torch.cuda.set_device(device.index or 0)

    def _begin(
        self,
        source: TileSource,
        corners: list[list[int]],
        batch: Batch,
        due: list[int],
        since: float,
        stain: np.ndarray | None,
    ) -> Future[Batch]:
        encoders = {index: self.encoders[index] for index in due}
        forms = {
            index: None if stain is None and each.resizes(source.side) else each.preprocessing
            for index, each in encoders.items()
        }
        buffers = self._free.get()
        try:
            images = {form: self._room(buffers, form, len(corners), source.side) for form in set(forms.values())}
        except BaseException:
            self._free.put(buffers)
            raise
        passage = _Passage(batch, forms, buffers, images, stain)
        if self.accelerated:
            firsts = range(0, len(corners), PIECE)
            pieces = [self._lanes.submit(self._read, passage, source, corners[at : at + PIECE], at) for at in firsts]
            work = self._launcher.submit(self._launch_when_read, passage, pieces)
        else:
            work = self._lanes.submit(self._read_and_encode, passage, source, corners)
        return self._collector.submit(self._collect, passage, work, since)

    def _room(self, buffers: dict[Form, Tensor], form: Form, tiles: int, read_side: int) -> Tensor:
        side = form.crop if form else read_side
        if form not in buffers or len(buffers[form]) < tiles * side * side * 3:
            pinned = self.encoders[0].device.type == "cuda"
            buffers[form] = torch.empty(tiles * side * side * 3, dtype=torch.uint8, pin_memory=pinned)
        return buffers[form][: tiles * side * side * 3].view(tiles, side, side, 3)

    def _read(self, passage: _Passage, source: TileSource, corners: list[list[int]], first: int) -> None:
        with self.readers.tiles(source, corners) as (pixels, damaged):
            for form, images in passage.images.items():
                tiles = torch.from_numpy(pixels)
                images[first : first + len(corners)] = resize_tiles(tiles, form) if form else tiles
                if passage.stain is not None:
                    restain(images[first : first + len(corners)].numpy(), passage.stain)
        passage.batch.damaged.extend(passage.batch.start + first + position for position in damaged)

    def _launch(self, passage: _Passage) -> None:
        passage.launched = time.monotonic()
        for index, form in passage.forms.items():
            passage.results[index] = self.encoders[index].start(passage.images[form], resized=form is not None)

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
    torch.set_num_threads(cores)
    encoders = [Encoder(partial(load_backbone, each), device, settings.precision, settings.compile) for each in weights]
    return Feed(encoders, readers, cores, settings.batch_size)
