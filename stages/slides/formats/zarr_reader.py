"""OME-Zarr (versions 0.1 to 0.5), on a disk or remote. No folder is ever listed."""

import asyncio
import zlib
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import zarr
from zarr.core.buffer import default_buffer_prototype
from zarr.storage import MemoryStore

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.find.zarr_files import MARKS, attributes, read_if_there
from wsi_pipeline.stages.slides.formats.grid import Grid
from wsi_pipeline.stages.slides.formats.mosaic import Mosaic
from wsi_pipeline.stages.slides.formats.ome import ome_images
from wsi_pipeline.stages.slides.formats.stored_image import Layer, StoredImage
from wsi_pipeline.stages.slides.remote.byte_files import open_bytes
from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.stages.slides.remote.requests import Missing
from wsi_pipeline.stages.slides.slide import DamagedPixels, not_brightfield, not_one_plane, stated_mpp

MICRONS = {"micrometer": 1.0, "micron": 1.0, "µm": 1.0, "um": 1.0, "nanometer": 1e-3, "millimeter": 1e3, "meter": 1e6}
RGB = ["FF0000", "00FF00", "0000FF"]
SAMPLED_CHUNKS = 16


class ZarrReader(Mosaic):
    reader = "zarr"

    def __init__(self, path: Location) -> None:
        super().__init__(path)
        self.show(_images(path))


def telling_files(root: Location) -> list[Location]:
    """Return what tells this slide from another: its metadata, and chunks of its finest and coarsest levels."""
    files = []
    for folder, described in _pyramids(root):
        levels = described["pyramid"]["datasets"]
        files += [folder / name for name in MARKS]
        for path in dict.fromkeys(folder / levels[level]["path"] for level in (0, -1)):
            array = _array(path)
            shape = [-(-size // side) for size, side in zip(array.shape, array.shards or array.chunks, strict=True)]
            spread = np.unique(np.linspace(0, np.prod(shape) - 1, SAMPLED_CHUNKS).astype(int))
            keys = [array.metadata.encode_chunk_key(tuple(map(int, np.unravel_index(at, shape)))) for at in spread]
            files += [path / name for name in (*MARKS, *keys)]
    return files


def _pyramids(root: Location) -> list[tuple[Location, dict[str, Any]]]:
    """Return each image's folder and attributes. bioformats2raw keeps a file's images in numbered folders."""
    if "plate" in (top := attributes(root)):
        raise SlideError("it is an OME-Zarr plate of many wells, not a slide. Give the folder of one image.")
    groups = [(root, top)] * ("multiscales" in top)
    while "multiscales" not in top and "multiscales" in (own := attributes(root / str(len(groups)))):
        groups.append((root / str(len(groups)), own))
    if not groups:
        raise SlideError("it is not OME-Zarr: no multiscales are listed there. Check the path, or convert the slide.")
    found = []
    for folder, described in groups:  # Pyramids over one array are one image, reduced in several ways.
        distinct = {each["datasets"][0]["path"]: each for each in reversed(described["multiscales"])}
        found += [(folder, described | {"pyramid": each}) for each in reversed(distinct.values())]
    return found


def _array(path: Location) -> zarr.Array:
    return zarr.open_array(_Store(path), mode="r")


def _images(root: Location) -> list[StoredImage]:
    xml = read_if_there(root / "OME/METADATA.ome.xml") if "bioformats2raw.layout" in attributes(root) else None
    names, images = dict(enumerate(each.name for each in (ome_images(xml) if xml else ()))), []
    for index, (folder, described) in enumerate(_pyramids(root)):
        pyramid = described["pyramid"]
        arrays = [_array(folder / level["path"]) for level in pyramid["datasets"]]
        axes = [each if isinstance(each, dict) else {"name": each} for each in pyramid.get("axes", "tczyx")]
        letters = "".join("c" if each.get("type") == "channel" else each["name"][0].lower() for each in axes)
        steps = [
            *pyramid["datasets"][0].get("coordinateTransformations", ()),
            *pyramid.get("coordinateTransformations", ()),
        ]
        scale = np.prod([np.ones(len(axes)), *(step["scale"] for step in steps if step["type"] == "scale")], axis=0)
        x, y = letters.index("x"), letters.index("y")
        mpp = stated_mpp(*(scale[axis] * MICRONS.get(axes[axis].get("unit", ""), 0) for axis in (x, y)))
        colours = [str(each.get("color")).upper() for each in described.get("omero", {}).get("channels", ())]
        order = [colours.index(colour) for colour in RGB] if sorted(colours) == sorted(RGB) else [0, 1, 2]
        layers = cache(partial(_layers, arrays, letters, order))
        name, shape = names.get(index) or str(pyramid.get("name") or ""), arrays[0].shape
        images.append(StoredImage(index + 1, name, shape[x], shape[y], mpp, layers, tiled=len(arrays) > 1))
    return images


def _layers(arrays: list[zarr.Array], axes: str, order: list[int]) -> list[Layer]:
    sizes = dict(zip(axes, arrays[0].shape, strict=True))
    if arrays[0].dtype != np.uint8 or sizes.get("c") != 3:
        raise not_brightfield(sizes.get("c", 1), arrays[0].dtype)
    if any(size > 1 for axis, size in sizes.items() if axis not in "cyx"):
        raise not_one_plane(axes.upper())
    return [_layer(array, axes, order) for array in arrays]


def _layer(array: zarr.Array, axes: str, order: list[int]) -> Layer:
    grid = Grid(*(sizes[axes.index(axis)] for sizes in (array.shape, array.chunks) for axis in "xy"))
    kept = [axis for axis in axes if axis in "cyx"]

    def decode(index: int) -> np.ndarray | None:
        x, y = grid.corner(index)
        window = {"c": slice(None), "x": slice(x, x + grid.tile_width), "y": slice(y, y + grid.tile_height)}
        try:
            tile = np.asarray(array[tuple(window.get(axis, 0) for axis in axes)])
        except (EOFError, zlib.error) as error:
            raise DamagedPixels(str(error)) from error
        # A chunk that was never written reads as the fill value, which is black.
        return (
            None if (tile == (array.fill_value or 0)).all() else tile.transpose([*map(kept.index, "yxc")])[..., order]
        )

    return Layer(grid, decode)


class _Store(MemoryStore):
    """Gives zarr an array's files with our retries and credentials. Only a file that is surely absent is a blank."""

    def __init__(self, folder: Location) -> None:
        super().__init__(read_only=True)
        self._folder = folder

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        data = await asyncio.to_thread(self._read, self._folder / key, byte_range)
        return None if data is None else (prototype or default_buffer_prototype()).buffer.from_bytes(data)

    def _read(self, path: Location, part: Any) -> bytes | None:
        if part is None:
            return read_if_there(path)
        with suppress(FileNotFoundError, Missing), open_bytes(path) as file:  # a chunk of a shard, or its index
            start = getattr(part, "start", getattr(part, "offset", max(0, file.size - getattr(part, "suffix", 0))))
            return file.read(start, getattr(part, "end", file.size) - start)
        return None
