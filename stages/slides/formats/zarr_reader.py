"""OME-Zarr, on a disk or remote.

Zarr stores no chunk that holds only its fill value, so an absent chunk is normally unscanned glass. But a copy that
is unfinished lacks chunks too. So each absent chunk is checked against what the rest of the pyramid shows there.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
import zarr

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.find.zarr_arrays import open_array
from wsi_pipeline.stages.slides.find.zarr_files import Pyramid, ZarrFolder
from wsi_pipeline.stages.slides.formats.mosaic import Mosaic
from wsi_pipeline.stages.slides.formats.ome import channel_order, ome_images
from wsi_pipeline.stages.slides.formats.stored_image import Grid, Layer, StoredImage
from wsi_pipeline.stages.slides.geometry import microns_per
from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.stages.slides.slide import (
    DamagedPixels,
    Region,
    not_brightfield,
    not_one_plane,
    stated_mpp,
)

MARGIN = 2  # pixels of a coarser level into which its filter spreads the neighbouring chunks
LEAST_TISSUE = 0.02  # the share of an area that must be stained for it to show tissue
LEAST_CUT_EDGE = 0.2  # the same, for the last row of pixels before an absent chunk
KEPT_CHUNKS = 8


class IncompleteCopy(SlideError):
    def __init__(
        self,
        message: str = "chunks of this OME-Zarr are missing inside its tissue. Let its copy finish, or copy it again.",
    ) -> None:
        super().__init__(message)


class ZarrReader(Mosaic):
    """An OME-Zarr folder with one image, or with the several that bioformats2raw writes."""

    reader = "zarr"

    def __init__(self, path: Location) -> None:
        super().__init__(path)
        folder = ZarrFolder(path)
        names = {}
        if "bioformats2raw.layout" in folder.attributes(path):
            xml = folder.if_there((path / "OME/METADATA.ome.xml").read_bytes)
            names = {number: image.name for number, image in enumerate(ome_images(xml) if xml else (), 1)}
        pyramids = enumerate(folder.pyramids(), 1)
        self.place_images([_image(folder, pyramid, number, names.get(number)) for number, pyramid in pyramids])


def check_absent_chunks(root: Path) -> None:
    """Raise IncompleteCopy now if reading any absent chunk of a finest level would."""
    folder = ZarrFolder(root)
    for pyramid in folder.pyramids():
        image = _image(folder, pyramid, number=1, name=None)
        array = open_array(folder, pyramid.levels[0])
        axes = _axis_letters(pyramid)
        sides = array.shards or array.chunks
        for position in np.ndindex(*(math.ceil(size / side) for size, side in zip(array.shape, sides, strict=True))):
            if not (pyramid.levels[0] / array.metadata.encode_chunk_key(position)).exists():
                width, height = (sides[axes.index(axis)] for axis in "xy")
                layer = image.layers()[0]
                x = position[axes.index("x")] * width
                y = position[axes.index("y")] * height
                for overlap in layer.grid.overlaps(x, y, width, height):
                    layer.tile(overlap.tile)


def _axes(pyramid: Pyramid) -> list[dict[str, str]]:
    return [axis if isinstance(axis, dict) else {"name": axis} for axis in pyramid.multiscale.get("axes", "tczyx")]


def _axis_letters(pyramid: Pyramid) -> str:
    return "".join("c" if axis.get("type") == "channel" else axis["name"][0].lower() for axis in _axes(pyramid))


def _image(folder: ZarrFolder, pyramid: Pyramid, number: int, name: str | None) -> StoredImage:
    multiscale = pyramid.multiscale
    arrays = [open_array(folder, level) for level in pyramid.levels]
    axes = _axes(pyramid)
    letters = _axis_letters(pyramid)
    scale = np.ones(len(axes))
    for owner in (multiscale["datasets"][0], multiscale):
        for step in owner.get("coordinateTransformations", ()):
            if step["type"] == "scale":
                scale *= step["scale"]
    x = letters.index("x")
    y = letters.index("y")
    channels = pyramid.attributes.get("omero", {}).get("channels", ())
    order = channel_order([str(channel.get("color")) for channel in channels])
    return StoredImage(
        number=number,
        name=name or str(multiscale.get("name") or ""),
        width=arrays[0].shape[x],
        height=arrays[0].shape[y],
        mpp=stated_mpp(scale[x] * microns_per(axes[x].get("unit")), scale[y] * microns_per(axes[y].get("unit"))),
        layers=cache(partial(_layers, arrays, letters, order)),
        tiled=len(arrays) > 1,
    )


def _layers(arrays: list[zarr.Array], axes: str, order: Sequence[int]) -> list[Layer]:
    sizes = dict(zip(axes, arrays[0].shape, strict=True))
    if arrays[0].dtype != np.uint8 or sizes.get("c") != 3:
        raise not_brightfield(sizes.get("c", 1), arrays[0].dtype)
    if any(size > 1 for axis, size in sizes.items() if axis not in "cyx"):
        raise not_one_plane(axes.upper())
    levels = [_Level(array, axes, order) for array in arrays]
    return [Layer(level.grid, partial(_checked_chunk, levels, number)) for number, level in enumerate(levels)]


class _Level:
    """One array, whose chunks are the stored tiles."""

    def __init__(self, array: zarr.Array, axes: str, order: Sequence[int]) -> None:
        self._array = array
        self._axes = axes
        self._order = list(order)
        self.fill = int(array.fill_value or 0)
        x = axes.index("x")
        y = axes.index("y")
        self.grid = Grid(array.shape[x], array.shape[y], tile_width=array.chunks[x], tile_height=array.chunks[y])
        self.cached_chunk = lru_cache(KEPT_CHUNKS)(self._chunk_unless_damaged)

    def chunk(self, index: int) -> np.ndarray | None:
        """Return RGB, or None if it holds only the fill value, as an absent chunk does."""
        x, y, width, height = self.grid.region(index)
        window = {"c": slice(None), "x": slice(x, x + width), "y": slice(y, y + height)}
        try:
            values = np.asarray(self._array[tuple(window.get(axis, 0) for axis in self._axes)])
        except (EOFError, zlib.error) as error:
            raise DamagedPixels(str(error)) from error
        if (values == self.fill).all():
            return None
        kept = [axis for axis in self._axes if axis in window]
        return values.transpose([kept.index(axis) for axis in "yxc"])[..., self._order]

    def stored_parts(self, region: Region) -> Iterator[np.ndarray]:
        """Yield the pixels under a region of each chunk that is stored."""
        for overlap in self.grid.overlaps(*region):
            chunk = self.cached_chunk(overlap.tile)
            if chunk is not None:
                yield chunk[overlap.in_tile]

    def stained_share(self, pixels: np.ndarray) -> float:
        """Return the share of pixels that are neither glass, nor black, nor the fill value."""
        lightest = pixels.max(axis=2).astype(int)
        darkest = pixels.min(axis=2).astype(int)
        is_fill = (np.abs(lightest - self.fill) < 16) & (np.abs(darkest - self.fill) < 16)
        return float(((lightest - darkest > 20) & ~is_fill).mean())

    def _chunk_unless_damaged(self, index: int) -> np.ndarray | None:
        with suppress(DamagedPixels, ValueError, RuntimeError):
            return self.chunk(index)
        return None


def _checked_chunk(levels: list[_Level], number: int, index: int) -> np.ndarray | None:
    level = levels[number]
    chunk = level.chunk(index)
    if chunk is None:
        if _hides_tissue(levels, number, level.grid.region(index)):
            raise IncompleteCopy
        return None
    # Each colour may have chunks of its own, and only some of them may have arrived.
    may_lack_a_colour = (chunk[0, 0] == level.fill).any()
    if may_lack_a_colour and (chunk == level.fill).all(axis=(0, 1)).any():
        far_from_fill = np.abs(chunk.astype(np.int16) - level.fill).max(axis=2) > 64
        if far_from_fill.mean() > LEAST_TISSUE:
            raise IncompleteCopy
    return chunk


def _hides_tissue(levels: list[_Level], number: int, absent: Region) -> bool:
    """Tell whether there is tissue under an absent chunk: the nearest level that stores that place decides."""
    level = levels[number]
    for other in [*levels[number + 1 :], *reversed(levels[:number])]:
        scale = other.grid.width / level.grid.width
        inner = Region(
            x=math.ceil(absent.x * scale) + MARGIN,
            y=math.ceil(absent.y * scale) + MARGIN,
            width=int(absent.width * scale) - 2 * MARGIN,
            height=int(absent.height * scale) - 2 * MARGIN,
        )
        is_stored = False
        for part in other.stored_parts(inner):
            if other.stained_share(part) > LEAST_TISSUE:
                return True
            is_stored = True
        if is_stored:
            return False
    # No level has anything there. Tissue that runs right up to the chunk's straight edge was surely cut by it.
    x, y, width, height = absent
    edges = [Region(x, y - 1, width, 1), Region(x, y + height, width, 1)]
    edges += [Region(x - 1, y, 1, height), Region(x + width, y, 1, height)]
    return any(level.stained_share(part) > LEAST_CUT_EDGE for edge in edges for part in level.stored_parts(edge))
