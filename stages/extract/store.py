"""The feature store: a Zarr 3 group of `features` and `coords`. docs/formats.md specifies it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wsi_pipeline.stages.errors import SlideError, StorageError

CHUNK_ROWS = 128
CHECKSUM_BYTES = 4


class DamagedStore(StorageError):
    """A chunk is missing, cut short or fails its checksum."""


@dataclass(frozen=True)
class SlideFeatures:
    """Features [N, D]; tile corners [N, 2] and a tile's side in level-0 pixels, where known."""

    features: np.ndarray
    coords: np.ndarray | None = None
    footprint: int | None = None


class StoreWriter:
    """Appends rows to a store under construction."""

    def __init__(self, path: Path) -> None:
        import zarr

        self._group = zarr.open_group(path, mode="r+")
        self._features = zarr.open_array(path / "features", mode="r+")

    @classmethod
    def create(cls, path: Path, rows: int, width: int, dtype: str = "float16") -> "StoreWriter":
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
        with np.errstate(over="ignore"):
            stored = features.astype(self._features.dtype)
        if not np.isfinite(stored).all():
            raise SlideError("some features are not finite numbers within float16's range. Try --precision float32.")
        self._features[start : start + len(stored)] = stored

    def read(self, start: int, stop: int) -> np.ndarray:
        return _read_checked(self._features, slice(start, stop))

    def finish(self, rows: int, coords: np.ndarray | None, attributes: dict[str, Any]) -> None:
        """Cut the store to `rows`, and add the coordinates and attributes."""

        self._features.resize((rows, self._features.shape[1]))
        if coords is not None:
            self._group.create_array(
                "coords",
                data=coords.astype(np.int64),
                chunks=(rows, 2),
                fill_value=np.iinfo(np.int64).min,
                compressors={"name": "crc32c"},
                chunk_key_encoding={"name": "default", "separator": "."},
                overwrite=True,
            )
        layout = {"tiles": rows, "width": self._features.shape[1], "has_coords": coords is not None}
        self._group.attrs.put({**attributes, **layout, "dtype": str(self._features.dtype)})


def data_files(attributes: dict[str, Any]) -> dict[str, int | None]:
    """Return the files that a complete store holds, each with its size where that is fixed."""
    rows = attributes["tiles"]
    chunk = CHUNK_ROWS * attributes["width"] * np.dtype(attributes["dtype"]).itemsize + CHECKSUM_BYTES
    files: dict[str, int | None] = {f"features/c.{index}.0": chunk for index in range(math.ceil(rows / CHUNK_ROWS))}
    files["features/zarr.json"] = None
    if attributes["has_coords"]:
        files |= {"coords/zarr.json": None, "coords/c.0.0": rows * 16 + CHECKSUM_BYTES}
    return files


def read_store(path: Path) -> SlideFeatures:
    """Read a whole store, checking every chunk."""
    import zarr

    try:
        attributes: dict[str, Any] = dict(zarr.open_group(path, mode="r").attrs)
        features = _read_checked(zarr.open_array(path / "features", mode="r"), slice(None))
        coords = np.asarray(zarr.open_array(path / "coords", mode="r")[:]) if attributes["has_coords"] else None
        if features.shape != (attributes["tiles"], attributes["width"]):
            raise ValueError("its shape differs from its record")
        if coords is not None and (coords == np.iinfo(np.int64).min).any():
            raise ValueError("its coordinates are missing")
    except (ValueError, KeyError, FileNotFoundError, DamagedStore) as error:
        raise DamagedStore(f"{path} is damaged: {error}") from error
    return SlideFeatures(features, coords, attributes.get("footprint"))


def _read_checked(array: Any, rows: slice) -> np.ndarray:
    try:
        features = np.asarray(array[rows])
    except ValueError as error:
        raise DamagedStore("a chunk fails its checksum") from error
    # A missing chunk is NaN throughout, and the checksum covers the rest, so one column tells.
    if np.isnan(features[:, 0]).any():
        raise DamagedStore("a chunk is missing")
    return features
