"""The process behind one reader of a `ReaderPool`."""

import mmap
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Literal

import cv2
import numpy as np

from wsi_pipeline.stages.common.processes import Parent, with_traceback
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.reading.plane import Plane
from wsi_pipeline.stages.slides.reading.readers import TileSource
from wsi_pipeline.stages.slides.reading.tiles import open_tile_plane, read_tile, tile_region, tile_side
from wsi_pipeline.stages.slides.remote import requests as remote
from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.stages.slides.slide import DamagedPixels


class TileReader:
    """Keeps the last source open, since slides are read one after another."""

    def __init__(self, answers: int, shared_tiles: int) -> None:
        self._answers, self._shared_tiles = answers, mmap.mmap(shared_tiles, 0)
        self._memory: mmap.mmap | None = None
        self._open: tuple[TileSource, Plane] | None = None
        self._closing = ExitStack()

    def choose(self, path: Location, footprint: int, tile_size: int, read: Literal["exact", "fast"]) -> TileSource:
        with open_slide(path) as slide, open_tile_plane(slide, footprint, tile_size, read) as plane:
            reading = (plane.method, plane.level, plane.reduction)
            return TileSource(path, footprint, os.urandom(16), tile_side(plane, footprint), *reading)

    def read(self, source: TileSource, corners: Sequence[Sequence[int]]) -> list[int]:
        if self._memory is None or len(self._memory) < len(corners) * source.side**2 * 3:
            self._memory = mmap.mmap(self._answers, 0)
        tiles: np.ndarray = np.ndarray((len(corners), source.side, source.side, 3), np.uint8, self._memory)
        plane, damaged = self._plane(source), []
        plane.expect(tile_region(plane, x, y, source.footprint) for x, y in corners)
        for position, (x, y) in enumerate(corners):
            try:
                tiles[position] = read_tile(plane, x, y, source.footprint)
            except DamagedPixels:
                tiles[position] = 0
                damaged.append(position)
        return damaged

    def _plane(self, source: TileSource) -> Plane:
        if self._open is None or self._open[0] != source:
            self._open = None
            self._closing.close()
            cv2.setNumThreads(1)
            slide = self._closing.enter_context(open_slide(source.path))
            plane = self._closing.enter_context(open_plane(slide, source.level, source.reduction))
            plane.share_through(self._shared_tiles, source.token)
            self._open = source, plane
        return self._open[1]


def serve() -> None:
    parent = Parent()
    reader = TileReader(*parent.files)
    remote.heartbeat = lambda: parent.send(("alive",))
    while True:
        action, arguments = parent.receive()
        try:
            answer = action(*arguments, remote.heartbeat) if callable(action) else getattr(reader, action)(*arguments)
            parent.send(("answer", answer))
        except Exception as error:
            parent.send(("error", with_traceback(error)))


if __name__ == "__main__":
    serve()
