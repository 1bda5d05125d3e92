"""The arrays of an OME-Zarr folder, and the files that hold their chunks. Importing this loads zarr."""

import asyncio
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.storage import MemoryStore

from wsi_pipeline.stages.slides.find.zarr_files import ZarrFolder
from wsi_pipeline.stages.slides.remote.byte_files import open_bytes
from wsi_pipeline.stages.slides.remote.location import Location


def open_array(folder: ZarrFolder, path: Location) -> zarr.Array:
    return zarr.open_array(_Store(folder, path), mode="r")


def chunk_files(folder: ZarrFolder, path: Location, most: int) -> list[Location]:
    """Return where up to `most` of an array's chunks would be stored, evenly spread over it."""
    array = open_array(folder, path)
    counts = [-(-size // side) for size, side in zip(array.shape, array.shards or array.chunks, strict=True)]
    numbers = np.unique(np.linspace(0, np.prod(counts) - 1, most).astype(int))
    positions = np.transpose(np.unravel_index(numbers, counts)).tolist()
    return [path / array.metadata.encode_chunk_key(tuple(position)) for position in positions]


class _Store(MemoryStore):
    """Gives zarr an array's files through our own reads, with their retries and credentials."""

    def __init__(self, folder: ZarrFolder, path: Location) -> None:
        super().__init__(read_only=True)
        self._folder = folder
        self._path = path

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        return await asyncio.to_thread(self.get_sync, key, prototype=prototype, byte_range=byte_range)

    def get_sync(self, key: str, *, prototype: Any = None, byte_range: Any = None) -> Any:
        data = self._folder.if_there(lambda: _read(self._path / key, byte_range))
        return None if data is None else (prototype or default_buffer_prototype()).buffer.from_bytes(data)


def _read(path: Location, byte_range: Any) -> bytes:
    """Return a whole file, or the part of a shard that zarr asks for: a chunk or the index."""
    if byte_range is None:
        return path.read_bytes()
    with open_bytes(path) as file:
        if isinstance(byte_range, RangeByteRequest):
            return file.read(byte_range.start, byte_range.end - byte_range.start)
        start = byte_range.offset if isinstance(byte_range, OffsetByteRequest) else file.size - byte_range.suffix
        return file.read(max(0, start), file.size)
