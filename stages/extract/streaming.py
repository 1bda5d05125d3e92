"""Tiles to features, in order, with reading overlapped with encoding and memory bounded."""

import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch

from wsi_pipeline.stages.extract.encoder import Encoder, resize_tile
from wsi_pipeline.stages.slides.plane import Plane
from wsi_pipeline.stages.slides.slide import DamagedPixels
from wsi_pipeline.stages.slides.tiles import read_tile

CPU_BATCH, ACCELERATOR_BATCH = 8, 64
SMALL_SLIDE, SMALL_BATCH = 128, 4  # Smaller batches keep every core busy to the end.


@dataclass
class Batch:
    """Tiles `start` to `stop` of a slide. `features` has, by encoder, a row for each that is not `damaged`.

    The two times are those that held the slide up: the time in each where a thread both reads and
    encodes, and waiting time where readers feed an accelerator.
    """

    start: int
    stop: int
    damaged: list[int] = field(default_factory=list)
    features: dict[int, np.ndarray] = field(default_factory=dict)
    reading_seconds: float = 0.0
    encoding_seconds: float = 0.0


@dataclass(frozen=True)
class TileStream:
    """Encodes a slide's tiles with several encoders from one read. Encoder i begins at tile `starts[i]`.

    Batches begin at multiples of the batch size, so a resumed slide is encoded just as an unbroken one.
    """

    plane: Plane
    coords: np.ndarray
    footprint: int
    encoders: Sequence[Encoder]
    starts: Sequence[int]

    def batches(
        self, threads: int, batch_size: int | None = None, feed: bool | None = None
    ) -> Generator[Batch, None, None]:
        """With `feed`, the default on an accelerator, the threads only read and the caller's thread encodes."""
        if feed is None:
            feed = self.encoders[0].device.type != "cpu"
        size = batch_size or (
            ACCELERATOR_BATCH if feed else CPU_BATCH if len(self.coords) > SMALL_SLIDE else SMALL_BATCH
        )
        # A core for each batch beats all cores on one batch, which spend their time waiting for each other.
        pool = ThreadPoolExecutor(threads, initializer=self._prepare_thread)
        starts = iter(range(min(self.starts), len(self.coords), size))
        ahead: deque[Future[tuple[Batch, dict[int, torch.Tensor]]]] = deque()
        try:
            while True:
                while len(ahead) < threads + 2 and (start := next(starts, None)) is not None:
                    ahead.append(pool.submit(self._read if feed else self._read_and_encode, start, size))
                if not ahead:
                    return
                asked = time.perf_counter()
                batch, images = ahead.popleft().result()
                if feed:
                    arrived = time.perf_counter()
                    self._encode(batch, images)
                    batch.reading_seconds, batch.encoding_seconds = arrived - asked, time.perf_counter() - arrived
                yield batch
        finally:
            pool.shutdown(cancel_futures=True)

    def _prepare_thread(self) -> None:
        torch.set_num_threads(1)
        # Pinning memory opens a context on the thread's device, which would otherwise be another worker's GPU 0.
        if (device := self.encoders[0].device).type == "cuda":
            torch.cuda.set_device(device.index or 0)

    def _read_and_encode(self, start: int, size: int) -> tuple[Batch, dict[int, torch.Tensor]]:
        began = time.perf_counter()
        batch, images = self._read(start, size)
        read = time.perf_counter()
        self._encode(batch, images)
        batch.reading_seconds, batch.encoding_seconds = read - began, time.perf_counter() - read
        return batch, {}

    def _read(self, start: int, size: int) -> tuple[Batch, dict[int, torch.Tensor]]:
        batch = Batch(start, min(start + size, len(self.coords)))
        due = {i: encoder for i, encoder in enumerate(self.encoders) if self.starts[i] <= start}
        pinned = self.encoders[0].device.type == "cuda"
        images = {
            i: torch.empty(size, *[encoder.preprocessing.crop] * 2, 3, dtype=torch.uint8, pin_memory=pinned)
            for i, encoder in due.items()
        }
        filled = 0
        for index, (x, y) in enumerate(self.coords[start : batch.stop].tolist(), start):
            try:
                tile = read_tile(self.plane, x, y, self.footprint)
            except DamagedPixels:
                batch.damaged.append(index)
                continue
            for i, encoder in due.items():
                images[i][filled] = resize_tile(tile, encoder.preprocessing)
            filled += 1
        return batch, {i: stack[:filled] for i, stack in images.items()}

    def _encode(self, batch: Batch, images: dict[int, torch.Tensor]) -> None:
        for i, stack in images.items():
            encoder = self.encoders[i]
            batch.features[i] = encoder(stack) if len(stack) else np.empty((0, encoder.width), np.float32)
