"""Reading one CLAM, TRIDENT, STAMP or plain PyTorch feature file."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.extract.interchange.bag import ForeignBag
from wsi_pipeline.stages.extract.interchange.finding import FEATURE_DATASETS, TORCH_SUFFIXES, find_bags

__all__ = ["find_bags", "read_bag"]

STAMP_TILE_MICRONS = 256.0
STAMP_TILE_PIXELS = 224


def read_bag(id: str, path: Path, slide_mpp: float | None = None) -> ForeignBag:
    """Read and check one file. No code in a pickle is ever run."""
    if path.parent.name.startswith("slide_features_"):
        raise _slide_level(path)
    try:
        if path.suffix.lower() in TORCH_SUFFIXES:
            return _read_torch(id, path, slide_mpp)
        return _read_h5(id, path, slide_mpp)
    except (OSError, KeyError, ValueError, TypeError, ZeroDivisionError) as error:
        raise SlideError(f"{path} is not a readable feature file ({error}). Copy or extract it again.") from error


def _read_torch(id: str, path: Path, slide_mpp: float | None) -> ForeignBag:
    import torch

    # TRIDENT saves a NumPy array. These names rebuild arrays of numbers and nothing else.
    rebuild = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [np.ndarray, np.dtype, rebuild, (rebuild, "numpy.core.multiarray._reconstruct")]
    allowed += [type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8")]
    try:
        with torch.serialization.safe_globals(allowed):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError) as error:
        raise SlideError(
            f"{path} is damaged, or holds Python objects, which are never loaded because they can run code. "
            "Save the features as one plain tensor [tiles, width]."
        ) from error

    def as_array(value: Any) -> np.ndarray:
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
        if isinstance(value, np.ndarray):
            return value
        raise SlideError(f"{path} holds no tensor of features. Save them as one plain tensor [tiles, width].")

    named = content if isinstance(content, dict) else {"features": content}
    features = _checked_features(path, as_array(next((named[key] for key in FEATURE_DATASETS if key in named), None)))
    bag = ForeignBag(id, features, slide_mpp=slide_mpp, source="pt")
    if named.get("coords") is not None:
        return _with_inferred_footprint(replace(bag, coords=_pixels(path, as_array(named["coords"]), len(features))))
    if (path.parent.parent / "h5_files" / f"{path.stem}.h5").is_file():
        return replace(bag, warnings=("The .pt files have no coordinates; import h5_files beside them to get those.",))
    return bag


def _read_h5(id: str, path: Path, slide_mpp: float | None) -> ForeignBag:
    with h5py.File(path, "r") as h5:
        name = next((name for name in FEATURE_DATASETS if name in h5), None)
        if name is None:
            raise SlideError(f"{path} has no dataset called {' or '.join(FEATURE_DATASETS)}. Give a feature file.")
        root, of_features = _attributes(h5), _attributes(h5[name])
        if root.get("feat_type", "tile") != "tile":
            raise _slide_level(path)
        features = _checked_features(path, np.asarray(h5[name][()]))
        coords, of_coords = (np.asarray(h5["coords"][()]), _attributes(h5["coords"])) if "coords" in h5 else (None, {})

    bag = ForeignBag(id, features, slide_mpp=slide_mpp)
    if name != "features" or "unit" in root:
        return _from_stamp(bag, path, coords, root)
    if coords is not None:
        bag = replace(bag, coords=_pixels(path, coords, len(features)))
    if "patch_size_level0" in of_coords or "encoder" in of_features:
        return _from_trident(bag, of_coords, of_features)
    return _from_clam(bag, path, of_coords)


def _from_trident(bag: ForeignBag, of_coords: dict[str, Any], of_features: dict[str, Any]) -> ForeignBag:
    magnification = of_coords.get("target_magnification")
    bag = replace(
        bag,
        source="trident",
        footprint=_size(of_coords.get("patch_size_level0")),
        tile_size=_size(of_coords.get("patch_size")),
        mpp=10 / float(magnification) if magnification else None,
        encoder=of_features.get("encoder"),
        extra={"coords_attributes": of_coords, "features_attributes": of_features},
    )
    return bag if bag.footprint else _with_inferred_footprint(bag)


def _from_clam(bag: ForeignBag, path: Path, of_coords: dict[str, Any]) -> ForeignBag:
    bag = replace(bag, source="clam")
    if bag.coords is None:
        return bag
    patches = of_coords if "patch_size" in of_coords else _clam_patches(path, bag.coords)
    downsample = np.ravel(patches.get("downsample", 1 if patches.get("patch_level") == 0 else 0))[0]
    tile_size = _size(patches.get("patch_size"))
    if not tile_size or not downsample or patches.get("custom_downsample", 1) != 1:
        return _with_inferred_footprint(bag)
    footprint = tile_size * round(downsample)  # CLAM spaces tiles by a whole downsample
    mpp = bag.slide_mpp and bag.slide_mpp * footprint / tile_size
    return replace(bag, footprint=footprint, tile_size=tile_size, mpp=mpp, extra={"coords_attributes": patches})


def _clam_patches(path: Path, coords: np.ndarray) -> dict[str, Any]:
    """Return the attributes of the patches file that these tiles came from, if it lies nearby."""
    for folder in path.absolute().parents[1:3]:
        file = folder / "patches" / f"{path.stem}.h5"
        if file.is_file() and h5py.is_hdf5(file):
            with h5py.File(file, "r") as h5:
                # A patches folder may be left from a tiling with other settings.
                if "coords" in h5 and np.array_equal(h5["coords"][()], coords):
                    return _attributes(h5["coords"])
    return {}


def _from_stamp(bag: ForeignBag, path: Path, coords: np.ndarray | None, root: dict[str, Any]) -> ForeignBag:
    tile_microns = float(root.get("tile_size_um", root.get("tile_size", STAMP_TILE_MICRONS)))
    tile_size = _size(root.get("tile_size_px")) or STAMP_TILE_PIXELS
    bag = replace(bag, source="stamp", tile_size=tile_size, mpp=tile_microns / tile_size, encoder=root.get("extractor"))
    if coords is None:
        return bag
    microns = _checked_coords(path, coords, len(bag.features)).astype(float)
    if not root.keys() & {"unit", "tile_size_um"} and not (np.diff(microns, axis=0) % STAMP_TILE_PIXELS).any():
        microns *= STAMP_TILE_MICRONS / STAMP_TILE_PIXELS  # the oldest files count in tile pixels
    elif root.get("unit", "um" if "tile_size_um" in root else None) != "um":
        raise SlideError(f"{path} does not state its coordinates in microns (unit='um'). Extract it again with STAMP.")

    scale = bag.slide_mpp or tile_microns / tile_size
    warning = (
        "STAMP files do not record the slide's resolution. The tile grid is right, so training is unaffected, but "
        "positions are not level-0 pixels: import with --slide-mpp to lay attention maps over the slides."
    )
    return replace(
        bag,
        coords=np.rint(microns / scale).astype(np.int64),
        footprint=round(tile_microns / scale),
        # Whole pixels lose a fraction of a micron. A grid has few distinct positions, so they are kept exactly.
        extra={"attributes": root, "microns_per_unit": scale, "microns": np.unique(microns).tolist()},
        warnings=() if bag.slide_mpp else (warning,),
    )


def _with_inferred_footprint(bag: ForeignBag) -> ForeignBag:
    """Take the commonest gap along rows and columns: each piece of tissue starts its own grid, so not the least."""
    if bag.coords is None:
        return bag
    steps = [np.diff(np.unique(points, axis=0), axis=0) for points in (bag.coords, bag.coords[:, ::-1])]
    gaps, counts = np.unique(np.concatenate([step[step[:, 0] == 0, 1] for step in steps]), return_counts=True)
    if not len(gaps):
        return bag
    return replace(bag, footprint=int(gaps[counts.argmax()]), extra=bag.extra | {"footprint_inferred": True})


def _unbatched(array: np.ndarray) -> np.ndarray:
    """Drop the axis that a loader with a batch size of one leaves: around the whole bag, or around each tile."""
    if array.ndim == 3 and 1 in array.shape[:2]:
        return array.squeeze(array.shape.index(1))
    return array


def _checked_features(path: Path, features: np.ndarray) -> np.ndarray:
    features = _unbatched(features)
    if features.shape == (0,):
        return features.reshape(0, 0)
    if features.ndim == 1:
        raise _slide_level(path)
    if features.ndim != 2 or features.dtype.kind != "f" or (len(features) and not features.shape[1]):
        raise SlideError(
            f"{path} holds {features.dtype} values of shape {list(features.shape)}. "
            "Features must be floating point, of shape [tiles, width]."
        )
    if bad := int((~np.isfinite(features)).any(axis=1).sum()):
        raise SlideError(f"{path} has NaN or infinite features in {bad} of {len(features)} tiles. Extract it again.")
    return features


def _checked_coords(path: Path, coords: np.ndarray, tiles: int) -> np.ndarray:
    if tiles == 0 and coords.size == 0:
        return coords.reshape(0, 2)
    coords = _unbatched(coords)
    if coords.shape != (tiles, 2) or not np.isfinite(coords).all():
        raise SlideError(
            f"{path} has {tiles} tiles, but not one finite x and y for each: its coordinates have shape "
            f"{list(coords.shape)}. Extract it again."
        )
    return coords


def _pixels(path: Path, coords: np.ndarray, tiles: int) -> np.ndarray:
    coords = _checked_coords(path, coords, tiles)
    if (coords % 1).any():
        raise SlideError(f"{path} has fractional coordinates and states no unit. Save them as level-0 pixels.")
    return coords.astype(np.int64)


def _slide_level(path: Path) -> SlideError:
    return SlideError(f"{path} holds one vector for the whole slide or patient. Import the tile features instead.")


def _size(value: Any) -> int | None:
    return round(float(value)) if value and float(value) >= 1 else None


def _attributes(node: h5py.HLObject) -> dict[str, Any]:
    """Return the attributes that JSON can hold: text, numbers and lists of numbers."""
    plain = {}
    for name, value in node.attrs.items():
        if isinstance(value, str | bytes):
            plain[name] = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        elif np.asarray(value).dtype.kind in "biuf" and np.isfinite(value).all():
            plain[name] = np.asarray(value).tolist()
    return plain
