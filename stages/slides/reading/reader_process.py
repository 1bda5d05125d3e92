"""The process behind one reader of a `ReaderPool`: it answers the pool's requests until its parent ends."""

import math
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from wsi_pipeline.stages.common.processes import Parent, with_traceback
from wsi_pipeline.stages.slides.formats.opening import copy_to_disk, needs_a_copy, open_slide
from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.reading.readers import Reply, TileSource
from wsi_pipeline.stages.slides.reading.tiles import Colour, ReadMode, TileReader, open_reduced_tiles, open_tiles
from wsi_pipeline.stages.slides.remote import requests
from wsi_pipeline.stages.slides.remote.location import Location, Remote
from wsi_pipeline.stages.slides.slide import DamagedPixels


class TileServer:
    """Reads tiles into the memory that it shares with the pool. It keeps the last slide open.

    Args:
        pixels_file: the descriptor of the memory in which it hands tiles over.
        shared_tiles_file: that of the memory in which all readers keep decoded stored tiles.
    """

    def __init__(self, pixels_file: int, shared_tiles_file: int) -> None:
        self._pixels_file = pixels_file
        self._shared_tiles = mmap.mmap(shared_tiles_file, 0)
        self._memory: mmap.mmap | None = None
        self._source: TileSource | None = None
        self._tiles: TileReader | None = None

    def choose(
        self,
        path: Location,
        scratch: Path | None,
        footprint: int,
        tile_size: int,
        read: ReadMode,
        colour: Colour,
        encoder_side: int | None,
    ) -> TileSource:
        """Answer `ReaderPool.source`. A remote slide may be copied into `scratch`."""
        self._close_slide()
        if scratch and isinstance(path, Remote) and needs_a_copy(path):
            path = copy_to_disk(path, scratch)
        with open_slide(path) as slide:
            reduced = None
            if read == "exact" and encoder_side:
                reduced = open_reduced_tiles(slide, footprint, tile_size, colour, encoder_side)
            tiles, decode = reduced or (open_tiles(slide, footprint, tile_size, read, colour), None)
        return TileSource(
            path=path,
            footprint=footprint,
            colour=colour,
            token=os.urandom(16),
            side=tiles.side,
            method=tiles.plane.method,
            level=tiles.plane.level,
            reduction=tiles.plane.reduction,
            decode=decode,
            warnings=tuple(tiles.warnings),
        )

    def read(self, source: TileSource, corners: Sequence[Sequence[int]]) -> list[int]:
        """Put the tiles into the shared memory, and return the positions of those that are damaged."""
        shape = (len(corners), source.side, source.side, 3)
        if self._memory is None or len(self._memory) < math.prod(shape):
            self._memory = mmap.mmap(self._pixels_file, 0)
        pixels: np.ndarray = np.ndarray(shape, np.uint8, self._memory)
        tiles = self._open(source)
        tiles.prefetch(corners)
        damaged = []
        for position, (x, y) in enumerate(corners):
            try:
                pixels[position] = tiles.read(x, y)
            except DamagedPixels:
                pixels[position] = 0
                damaged.append(position)
        return damaged

    def _open(self, source: TileSource) -> TileReader:
        if self._tiles is None or self._source != source:
            self._close_slide()
            cv2.setNumThreads(1)
            slide = open_slide(source.path)
            with slide.closed_on_error():
                plane = open_plane(slide, source.level, source.reduction)
                plane.share_through(self._shared_tiles, source.token)
                self._tiles = TileReader(plane, source.footprint, source.colour)
            self._source = source
        return self._tiles

    def _close_slide(self) -> None:
        if self._tiles:
            self._tiles.plane.slide.close()
        self._tiles = None


def serve() -> None:
    parent = Parent()
    server = TileServer(*parent.files)

    def alive() -> None:
        parent.send(Reply("alive"))

    requests.heartbeat = alive
    while True:
        action, arguments = parent.receive()
        try:
            answer = action(*arguments, alive) if callable(action) else getattr(server, action)(*arguments)
            parent.send(Reply("answer", answer))
        except Exception as error:
            parent.send(Reply("error", with_traceback(error)))


if __name__ == "__main__":
    serve()
