"""The feature store: a Zarr 3 group of `features` and `coords`. docs/formats.md specifies it."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import google_crc32c
import numpy as np

from wsi_pipeline.stages.common.errors import SlideError

CHUNK_ROWS = 128
CHECKSUM_BYTES = 4
COORDS = "coords/c.0.0"


@dataclass(frozen=True)
class SlideFeatures:
    """Features [N, D]; tile corners [N, 2] and a tile's side in level-0 pixels, where known."""

    features: np.ndarray
    coords: np.ndarray | None = None
    footprint: int | None = None


@dataclass(frozen=True)
class Layout:
    """The shape and type of a store's arrays, from which its files' names and sizes follow."""

    tiles: int
    width: int
    dtype: str
    has_coords: bool

    def chunks(self) -> list[str]:
        """Return the names of the features' chunks."""
        return [f"features/c.{index}.0" for index in range(math.ceil(self.tiles / CHUNK_ROWS))]

    def files(self) -> dict[str, int | None]:
        """Return the files of the arrays, each with its size where that is fixed."""
        chunk = CHUNK_ROWS * self.width * np.dtype(self.dtype).itemsize + CHECKSUM_BYTES
        coords = {"coords/zarr.json": None, COORDS: self.tiles * 16 + CHECKSUM_BYTES} if self.has_coords else {}
        return {**dict.fromkeys(self.chunks(), chunk), "features/zarr.json": None, **coords}

    def decode(self, read: Callable[[str], bytes], footprint: int | None) -> SlideFeatures:
        """Take the arrays straight from their raw chunks, so that the bytes used are the bytes that `read` checked."""
        features = np.empty((self.tiles, self.width), self.dtype)
        for index, name in enumerate(self.chunks()):
            rows = features[index * CHUNK_ROWS :][:CHUNK_ROWS]
            rows[:] = np.frombuffer(read(name), self.dtype, rows.size).reshape(rows.shape)
        if not self.has_coords:
            return SlideFeatures(features, None, footprint)
        coords = np.frombuffer(read(COORDS), "<i8", 2 * self.tiles).reshape(-1, 2).copy()
        return SlideFeatures(features, coords, footprint)


def is_intact(name: str, content: bytes) -> bool:
    """Check one of a store's files by itself: a chunk ends in its own CRC."""
    if not name.endswith(".json"):
        return google_crc32c.value(content[:-CHECKSUM_BYTES]) == int.from_bytes(content[-CHECKSUM_BYTES:], "little")
    try:
        return json.loads(content)["node_type"] == "array"
    except (ValueError, KeyError):
        return False


class StoreWriter:
    """Appends rows to a store under construction."""

    def __init__(self, path: Path) -> None:
        import zarr

        self._path = path
        self._features = zarr.open_array(path / "features", mode="r+")

    @classmethod
    def create(cls, path: Path, rows: int, width: int, dtype: str = "float16") -> "StoreWriter":
        """Start an empty store with room for `rows` tiles."""
        import zarr

        # Float16 features hardly compress, and raw chunks have a size that a stat can check.
        # The NaN fill makes a lost chunk visible even to readers that check nothing.
        zarr.open_group(path, mode="w", zarr_format=3).create_array(
            "features",
            shape=(rows, width),
            chunks=(CHUNK_ROWS, width),
            dtype=dtype,
            fill_value=np.nan,
            compressors={"name": "crc32c"},
            chunk_key_encoding={"name": "default", "separator": "."},
        )
        return cls(path)

    def write(self, start: int, features: np.ndarray) -> None:
        """Write rows from `start` on."""
        with np.errstate(over="ignore"):
            stored = features.astype(self._features.dtype)
        if not np.isfinite(stored).all():
            raise SlideError("some features are not finite numbers within float16's range. Try --precision float32.")
        self._features[start : start + len(stored)] = stored

    def holds(self, rows: int) -> bool:
        """Tell whether this many rows were written, and are undamaged."""
        chunks = {name: self._path / name for name in self._layout(rows, False).chunks()}
        return all(path.is_file() and is_intact(name, path.read_bytes()) for name, path in chunks.items())

    def finish(self, rows: int, coords: np.ndarray | None) -> Layout:
        """Cut the store to `rows`, and add the coordinates."""
        import zarr

        self._features.resize((rows, self._features.shape[1]))
        if coords is not None:
            zarr.create_array(
                self._path / "coords",
                data=coords.astype(np.int64),
                chunks=(rows, 2),
                fill_value=np.iinfo(np.int64).min,
                compressors={"name": "crc32c"},
                chunk_key_encoding={"name": "default", "separator": "."},
                overwrite=True,
            )
        return self._layout(rows, coords is not None)

    def _layout(self, rows: int, has_coords: bool) -> Layout:
        return Layout(rows, self._features.shape[1], str(self._features.dtype), has_coords)
