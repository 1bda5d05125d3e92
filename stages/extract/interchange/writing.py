"""The files in which CLAM, TRIDENT or STAMP expects a bag: their places, their contents, and writing them."""

import io
import math
import re
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import h5py
import numpy as np

from wsi_pipeline.stages.common.errors import DiskError, SlideError
from wsi_pipeline.stages.extract.interchange.bag import ForeignBag
from wsi_pipeline.stages.extract.interchange.reading import read_attributes, read_bag

Format = Literal["clam", "trident", "stamp"]


class Dataset(NamedTuple):
    values: np.ndarray
    attributes: dict[str, Any]


@dataclass(frozen=True)
class H5File:
    """An HDF5 file that is yet to be written."""

    path: Path
    datasets: dict[str, Dataset]
    attributes: dict[str, Any] = field(default_factory=dict)

    def content(self) -> bytes:
        with h5py.File.in_memory() as h5:
            h5.attrs.update(self.attributes)
            for name, dataset in self.datasets.items():
                h5.create_dataset(name, data=dataset.values).attrs.update(dataset.attributes)
            h5.flush()
            return h5.id.get_file_image()

    def is_there(self) -> bool:
        """Tell whether the file at `path` has these very values and attributes. It may have more."""
        try:
            with h5py.File(self.path, "r") as h5:
                return self.attributes.items() <= read_attributes(h5).items() and all(
                    dataset.attributes.items() <= read_attributes(h5[name]).items()
                    and np.array_equal(h5[name][()], dataset.values)
                    for name, dataset in self.datasets.items()
                )
        except (OSError, KeyError, TypeError, RuntimeError):
            return False


@dataclass(frozen=True)
class TensorFile:
    """A .pt file of one tensor that is yet to be written."""

    path: Path
    features: np.ndarray

    def content(self) -> bytes:
        import torch

        buffer = io.BytesIO()
        torch.save(torch.from_numpy(self.features), buffer)
        return buffer.getvalue()

    def is_there(self) -> bool:
        """Tell whether the file at `path` has these very values."""
        try:
            return np.array_equal(read_bag(self.path.stem, self.path).features, self.features)
        except SlideError:
            return False


BagFile = H5File | TensorFile


def bag_files(bag: ForeignBag, folder: Path, format: Format) -> list[BagFile]:
    """Return one slide's files under `folder`, or raise a SlideError that says what the bag lacks for this format."""
    return {"clam": _clam_files, "trident": _trident_files, "stamp": _stamp_files}[format](bag, folder)


def write_bag(bag: ForeignBag, folder: Path, format: Format) -> list[Path]:
    """Write those of a slide's files that are missing, and return them all. No file is ever written over."""
    files = bag_files(bag, folder, format)
    for file in files:
        if not file.path.exists():
            _write(file.path, file.content())
    return [file.path for file in files]


def _clam_files(bag: ForeignBag, folder: Path) -> list[BagFile]:
    bag = _in_level0_pixels(bag, "CLAM")
    features = bag.features.astype(np.promote_types(bag.features.dtype, np.float32), order="C")
    files: list[BagFile] = []
    if bag.coords is not None:  # CLAM trains from the .pt file alone.
        datasets = {"features": Dataset(features, {}), "coords": Dataset(bag.coords, {})}
        files.append(H5File(folder / "h5_files" / f"{bag.id}.h5", datasets))
        if bag.footprint and not bag.extra.get("footprint_inferred"):
            attributes = {"patch_size": bag.footprint, "patch_level": 0, "downsample": [1.0, 1.0], "name": bag.id}
            attributes |= _original(bag, "clam", "coords_attributes")
            files.append(H5File(folder / "patches" / f"{bag.id}.h5", {"coords": Dataset(bag.coords, attributes)}))
    return [*files, TensorFile(folder / "pt_files" / f"{bag.id}.pt", features)]


def _trident_files(bag: ForeignBag, folder: Path) -> list[BagFile]:
    bag = _in_level0_pixels(bag, "TRIDENT")
    corners = _coords(bag, "TRIDENT")
    geometry = _original(bag, "trident", "coords_attributes")
    if not geometry.keys() >= {"target_magnification", "patch_size"}:
        geometry = _trident_geometry(bag)
    coords = Dataset(corners, geometry)
    of_features = {"encoder": bag.encoder or "unknown", "name": bag.id}
    of_features |= _original(bag, "trident", "features_attributes")
    features = Dataset(bag.features if bag.source == "trident" else bag.features.astype(np.float32), of_features)

    magnification = float(geometry["target_magnification"])
    overlap = int(geometry.get("overlap", 0))
    tiling = folder / f"{magnification:g}x_{int(geometry['patch_size'])}px_{overlap}px_overlap"
    of_encoder = tiling / f"features_{_folder_name(of_features['encoder'])}"
    return [
        H5File(tiling / "patches" / f"{bag.id}_patches.h5", {"coords": coords}),
        H5File(of_encoder / f"{bag.id}.h5", {"features": features, "coords": coords}),
    ]


def _trident_geometry(bag: ForeignBag) -> dict[str, Any]:
    footprint = _footprint(bag, "TRIDENT")
    tile_size = bag.tile_size or footprint
    magnification = _nominal(10 / (bag.mpp or _slide_mpp(bag, "TRIDENT") * footprint / tile_size))
    return {
        "patch_size": tile_size,
        "patch_size_level0": footprint,
        "overlap": bag.extra.get("overlap", 0),
        "target_magnification": magnification,
        "level0_magnification": _nominal(magnification * footprint / tile_size),
        "name": bag.id,
    } | {key: bag.extra[key] for key in ("level0_width", "level0_height") if key in bag.extra}


def _nominal(magnification: float) -> float:
    """Return 5, 10, 20 or 40 when within a tenth of one, so that a cohort shares a folder."""
    usual = 10 * 2 ** round(math.log2(magnification / 10))
    return usual if abs(magnification / usual - 1) < 0.1 else max(1, round(magnification))


def _stamp_files(bag: ForeignBag, folder: Path) -> list[BagFile]:
    coords = _coords(bag, "STAMP")
    if bag.source == "stamp":
        scale = _stamp_microns_per_unit(bag, "STAMP")
        exact = {round(value / scale): value for value in bag.extra["microns"]}
        microns = np.array([exact.get(value, value * scale) for value in coords.ravel().tolist()]).reshape(-1, 2)
    else:
        scale = _slide_mpp(bag, "STAMP")
        microns = coords * scale
    footprint = _footprint(bag, "STAMP")
    tile_size = bag.tile_size or footprint
    # STAMP wants one tile size throughout a cohort, which the nominal resolution gives and the slide's does not.
    tile_microns = bag.mpp * tile_size if bag.mpp else footprint * scale
    attributes = {
        "unit": "um",
        "tile_size_um": round(tile_microns, 6),
        "tile_size_px": tile_size,
        "feat_type": "tile",
        "extractor": bag.encoder or "unknown",
    } | _original(bag, "stamp", "attributes")
    attributes.pop("stamp_version", None)  # STAMP refuses files from a version above its own.

    if np.abs(bag.features).max(initial=0) > np.finfo(np.float16).max and bag.source != "stamp":
        raise SlideError(f"{bag.id} has features too large for STAMP's float16. Export it as clam or trident.")
    features = bag.features if bag.source == "stamp" else bag.features.astype(np.float16)
    datasets = {"feats": Dataset(features, {}), "coords": Dataset(microns.astype(np.float32), {})}
    return [H5File(folder / _folder_name(str(attributes["extractor"])) / f"{bag.id}.h5", datasets, attributes)]


def _in_level0_pixels(bag: ForeignBag, tool: str) -> ForeignBag:
    """Rescale a STAMP bag, which may have been read without its slide's resolution."""
    if bag.source != "stamp" or bag.coords is None:
        return bag
    factor = _stamp_microns_per_unit(bag, tool) / _slide_mpp(bag, tool)
    coords = np.rint(bag.coords * factor).astype(np.int64)
    return replace(bag, coords=coords, footprint=round(_footprint(bag, tool) * factor))


def _stamp_microns_per_unit(bag: ForeignBag, tool: str) -> float:
    if "microns_per_unit" not in bag.extra:
        raise SlideError(f"{bag.id} has no known tile size, which {tool} files need. Import it with --tile-microns.")
    return bag.extra["microns_per_unit"]


def _original(bag: ForeignBag, source: str, key: str) -> dict[str, Any]:
    """Return attributes that were imported with the bag, if it came from this same tool."""
    return dict(bag.extra.get(key, {})) if bag.source == source else {}


def _coords(bag: ForeignBag, tool: str) -> np.ndarray:
    if bag.coords is None:
        raise SlideError(f"{bag.id} has no tile coordinates, which {tool} files need. Export it with --format clam.")
    return bag.coords


def _footprint(bag: ForeignBag, tool: str) -> int:
    if bag.footprint is None:
        raise SlideError(f"{bag.id} has no known tile size, which {tool} files need. Export it with --format clam.")
    return bag.footprint


def _slide_mpp(bag: ForeignBag, tool: str) -> float:
    if bag.slide_mpp is None:
        raise SlideError(f"{bag.id} has no known resolution, which {tool} files need. Give it with --slide-mpp.")
    return bag.slide_mpp


def _folder_name(encoder: str) -> str:
    return re.sub(r"[^\w.-]+", "-", str(encoder)).strip(".") or "unknown"


def _write(path: Path, content: bytes) -> None:
    """Write a whole file or none. It comes built, because HDF5 and torch crash when a write of their own fails."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(content)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise DiskError(f"Cannot write {path}: {error}. Check the folder's permissions and free space.") from error
