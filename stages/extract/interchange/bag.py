"""A slide's features on their way from or to another tool, and the checks that their arrays must pass."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError

LARGEST_COORDINATE = 2**40


@dataclass(frozen=True)
class ForeignBag:
    """One slide's features, in its file's row order. None means unknown.

    Attributes:
        features: [tiles, width].
        coords: Each tile's top-left corner, [tiles, 2], in level-0 pixels. A STAMP bag with no `slide_mpp` is in
            pixels of its own tiles instead, which gives the tiles' layout but not their place on the slide.
        footprint: A tile's side, in the units of `coords`.
        slide_mpp: The slide's microns per pixel.
        tile_size: A tile's side in pixels, as it was cut.
        mpp: The microns per pixel of a tile, as it was cut.
        source: The tool that wrote the file, or "pt" for a plain tensor.
        extra: What is needed to write the source's format again.
    """

    id: str
    features: np.ndarray
    coords: np.ndarray | None = None
    footprint: int | None = None
    slide_mpp: float | None = None
    tile_size: int | None = None
    mpp: float | None = None
    encoder: str | None = None
    source: str = "pt"
    extra: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    def with_warning(self, warning: str) -> "ForeignBag":
        return replace(self, warnings=(*self.warnings, warning))

    def with_inferred_footprint(self) -> "ForeignBag":
        """Take a tile's side to be the usual gap between tiles."""
        gap = None if self.coords is None else commonest_gap(self.coords)
        if gap is None:
            return self
        return replace(self, footprint=gap, extra=self.extra | {"footprint_inferred": True})


def commonest_gap(coords: np.ndarray) -> int | None:
    """Return the commonest gap along rows and columns. The least would not do: each contour may start its own grid."""
    gaps = []
    for points in (coords, coords[:, ::-1]):
        steps = np.diff(np.unique(points, axis=0), axis=0)
        gaps.append(steps[steps[:, 0] == 0, 1])
    sizes, counts = np.unique(np.concatenate(gaps), return_counts=True)
    return int(sizes[counts.argmax()]) if len(sizes) else None


def checked_features(path: Path, features: np.ndarray) -> np.ndarray:
    """Return a file's features as finite floating-point numbers [tiles, width], or say what they are instead."""
    features = _unbatched(features)
    if features.shape == (0,):
        return features.reshape(0, 0)
    if features.ndim == 1:
        raise slide_level_error(path)
    if features.ndim != 2 or features.dtype.kind != "f" or (len(features) and not features.shape[1]):
        raise SlideError(
            f"{path} holds {features.dtype} values of shape {list(features.shape)}. "
            "Features must be floating point, of shape [tiles, width]."
        )
    bad = np.count_nonzero(~np.isfinite(features).all(axis=1))
    if bad:
        raise SlideError(f"{path} has NaN or infinite features in {bad} of {len(features)} tiles. Extract it again.")
    return features


def checked_coords(path: Path, coords: np.ndarray, tiles: int) -> np.ndarray:
    """Return a file's coordinates as [tiles, 2], in whatever unit it uses."""
    if tiles == 0 and coords.size == 0:
        return coords.reshape(0, 2)
    coords = _unbatched(coords)
    if coords.shape != (tiles, 2) or not (np.abs(coords.astype(float)) < LARGEST_COORDINATE).all():
        raise SlideError(
            f"{path} has {tiles} tiles, but not one finite x and y for each: its coordinates have shape "
            f"{list(coords.shape)}. Extract it again."
        )
    return coords


def checked_pixels(path: Path, coords: np.ndarray, tiles: int) -> np.ndarray:
    """Return coordinates that state no unit, and so must be whole pixels."""
    coords = checked_coords(path, coords, tiles)
    if (coords % 1).any():
        raise SlideError(f"{path} has fractional coordinates and states no unit. Save them as level-0 pixels.")
    return coords.astype(np.int64)


def stated_size(value: Any) -> int | None:
    """Return a size in pixels from a file's attribute, which may be absent or zero."""
    return round(float(value)) if value and float(value) >= 1 else None


def slide_level_error(path: Path) -> SlideError:
    return SlideError(f"{path} holds one vector for the whole slide or patient. Import the tile features instead.")


def _unbatched(array: np.ndarray) -> np.ndarray:
    """Drop the axis that a loader with a batch size of one leaves: around the whole bag, or around each tile."""
    if array.ndim == 3 and 1 in array.shape[:2]:
        return array.squeeze(array.shape.index(1))
    return array
