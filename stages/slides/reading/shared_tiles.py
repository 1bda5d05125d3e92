"""A cache of the file's decoded tiles, shared by a worker's reader processes so that each is decoded once."""

import mmap
import struct
import zlib

import numpy as np

LARGEST_TILE_BYTES = 1 << 20  # Strips and larger tiles cost more to copy for every use than a reader's own cache.
HEADER = struct.Struct("16sQHHI")  # the plane's token, the tile's index, height and width, a checksum of it all


class SharedTiles:
    """One plane's view of the memory. A tile has one place in it, and a later tile there replaces it.

    There is no lock for a killed reader to leave behind: the checksum shows a tile that was being overwritten.
    """

    def __init__(self, memory: mmap.mmap, token: bytes, tile_bytes: int) -> None:
        self._memory = memory
        self._token = token
        self._slot_bytes = HEADER.size + tile_bytes

    def get(self, index: int) -> np.ndarray | None:
        place = self._place(index)
        token, stored_index, height, width, checksum = HEADER.unpack_from(self._memory, place)
        if token != self._token or stored_index != index:
            return None
        pixels = self._memory[place + HEADER.size : place + HEADER.size + height * width * 3]
        if self._checksum(index, height, pixels) != checksum:
            return None
        return np.frombuffer(pixels, np.uint8).reshape(height, width, 3)

    def put(self, index: int, tile: np.ndarray) -> None:
        pixels = tile.tobytes()
        place = self._place(index)
        header = HEADER.pack(self._token, index, *tile.shape[:2], self._checksum(index, len(tile), pixels))
        self._memory[place : place + len(header) + len(pixels)] = header + pixels

    def _checksum(self, index: int, height: int, pixels: bytes) -> int:
        return zlib.crc32(pixels, zlib.crc32(HEADER.pack(self._token, index, height, 0, 0)))

    def _place(self, index: int) -> int:
        return index % (len(self._memory) // self._slot_bytes) * self._slot_bytes
