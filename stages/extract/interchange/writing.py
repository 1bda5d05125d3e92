"""Writing a bag where and how CLAM, TRIDENT or STAMP expects it."""

import io
import math
import re
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np

from wsi_pipeline.stages.common.errors import SlideError, StorageError
from wsi_pipeline.stages.extract.interchange.bag import ForeignBag

Dataset = tuple[np.ndarray, dict[str, Any]]  # values and attributes


def write_bag(bag: ForeignBag, folder: Path, format: Literal["clam", "trident", "stamp"]) -> list[Path]:
    """Write one slide's files under `folder` and return them. Each has its name only once it is complete."""
    return {"clam": _write_clam, "trident": _write_trident, "stamp": _write_stamp}[format](bag, folder)


def _write_clam(bag: ForeignBag, folder: Path) -> list[Path]:
    import torch

    bag = _in_level0_pixels(bag, "CLAM")
    features = bag.features.astype(np.promote_types(bag.features.dtype, np.float32), order="C")
    written = []
    if bag.coords is not None:  # CLAM trains from the .pt file alone
        datasets: dict[str, Dataset] = {"features": (features, {}), "coords": (bag.coords, {})}
        written.append(_write_h5(folder / "h5_files" / f"{bag.id}.h5", datasets))
        if bag.footprint and not bag.extra.get("footprint_inferred"):
            attributes = {"patch_size": bag.footprint, "patch_level": 0, "downsample": [1.0, 1.0], "name": bag.id}
            attributes |= _original(bag, "clam", "coords_attributes")
            written.append(_write_h5(folder / "patches" / f"{bag.id}.h5", {"coords": (bag.coords, attributes)}))
    torch.save(torch.from_numpy(features), content := io.BytesIO())
    return [*written, _write(folder / "pt_files" / f"{bag.id}.pt", content.getvalue())]


def _write_trident(bag: ForeignBag, folder: Path) -> list[Path]:
    bag = _in_level0_pixels(bag, "TRIDENT")
    coords = _coords(bag, "TRIDENT")
    of_coords = _original(bag, "trident", "coords_attributes")
    if not of_coords.keys() >= {"target_magnification", "patch_size"}:
        of_coords = _trident_geometry(bag)
    of_features = {"encoder": bag.encoder or "unknown", "name": bag.id} | _original(
        bag, "trident", "features_attributes"
    )

    magnification, overlap = float(of_coords["target_magnification"]), int(of_coords.get("overlap", 0))
    tiling = folder / f"{magnification:g}x_{int(of_coords['patch_size'])}px_{overlap}px_overlap"
    features = bag.features if bag.source == "trident" else bag.features.astype(np.float32)
    return [
        _write_h5(tiling / "patches" / f"{bag.id}_patches.h5", {"coords": (coords, of_coords)}),
        _write_h5(
            tiling / f"features_{_folder_name(of_features['encoder'])}" / f"{bag.id}.h5",
            {"features": (features, of_features), "coords": (coords, of_coords)},
        ),
    ]


def _trident_geometry(bag: ForeignBag) -> dict[str, Any]:
    footprint = _footprint(bag, "TRIDENT")
    tile_size = bag.tile_size or footprint
    magnification = _nominal(10 / (bag.mpp or _slide_mpp(bag, "TRIDENT") * footprint / tile_size))
    return {
        "patch_size": tile_size,
        "patch_size_level0": footprint,
        "overlap": 0,
        "target_magnification": magnification,
        "level0_magnification": _nominal(magnification * footprint / tile_size),
        "name": bag.id,
    } | {key: bag.extra[key] for key in ("level0_width", "level0_height") if key in bag.extra}


def _nominal(magnification: float) -> float:
    """Return 5, 10, 20 or 40 when within a tenth of one, so that a cohort shares a folder."""
    usual = 10 * 2 ** round(math.log2(magnification / 10))
    return usual if abs(magnification / usual - 1) < 0.1 else max(1, round(magnification))


def _write_stamp(bag: ForeignBag, folder: Path) -> list[Path]:
    coords = _coords(bag, "STAMP")
    root = _original(bag, "stamp", "attributes")
    root.pop("stamp_version", None)  # STAMP refuses files from a version above its own
    if "microns_per_unit" in bag.extra:
        scale = bag.extra["microns_per_unit"]
        exact = {round(value / scale): value for value in bag.extra["microns"]}
        microns = np.array([exact.get(value, value * scale) for value in coords.ravel().tolist()]).reshape(-1, 2)
    else:
        scale = _slide_mpp(bag, "STAMP")
        microns = coords * scale
    footprint = _footprint(bag, "STAMP")
    tile_size = bag.tile_size or footprint
    # STAMP wants one tile size throughout a cohort, which the nominal resolution gives and the slide's does not.
    tile_microns = bag.mpp * tile_size if bag.mpp else footprint * scale
    stated = {"unit": "um", "tile_size_um": round(tile_microns, 6), "tile_size_px": tile_size, "feat_type": "tile"}
    root = stated | {"extractor": bag.encoder or "unknown"} | root

    if np.abs(bag.features).max(initial=0) > np.finfo(np.float16).max and bag.source != "stamp":
        raise SlideError(f"{bag.id} has features too large for STAMP's float16. Export it as clam or trident.")
    features = bag.features if bag.source == "stamp" else bag.features.astype(np.float16)
    datasets: dict[str, Dataset] = {"feats": (features, {}), "coords": (microns.astype(np.float32), {})}
    return [_write_h5(folder / _folder_name(root["extractor"]) / f"{bag.id}.h5", datasets, root)]


def _in_level0_pixels(bag: ForeignBag, tool: str) -> ForeignBag:
    """Rescale a STAMP bag that was read without its slide's resolution."""
    if "microns_per_unit" not in bag.extra:
        return bag
    factor = bag.extra["microns_per_unit"] / _slide_mpp(bag, tool)
    coords = np.rint(_coords(bag, tool) * factor).astype(np.int64)
    return replace(bag, coords=coords, footprint=round(_footprint(bag, tool) * factor))


def _original(bag: ForeignBag, source: str, key: str) -> dict[str, Any]:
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


def _write_h5(path: Path, datasets: dict[str, Dataset], root: dict[str, Any] | None = None) -> Path:
    with h5py.File.in_memory() as h5:
        h5.attrs.update(root or {})
        for name, (values, attributes) in datasets.items():
            h5.create_dataset(name, data=values).attrs.update(attributes)
        h5.flush()
        return _write(path, h5.id.get_file_image())


def _write(path: Path, content: bytes) -> Path:
    """Files are built in memory, because HDF5 and torch crash on a failed write instead of reporting it."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(content)
            return temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error}. Check the folder's permissions and free space.") from error
