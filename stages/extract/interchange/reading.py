"""Reading one feature file: HDF5 from CLAM, TRIDENT or STAMP, or a PyTorch tensor, plain or from Slideflow."""

import math
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.extract.interchange.bag import (
    ForeignBag,
    checked_features,
    checked_pixels,
    slide_level_error,
    stated_size,
)
from wsi_pipeline.stages.extract.interchange.finding import FEATURE_DATASETS, TORCH_SUFFIXES, feature_dataset
from wsi_pipeline.stages.extract.interchange.slideflow import is_slideflow_bag, with_slideflow_geometry
from wsi_pipeline.stages.extract.interchange.stamp import states_tile_size, with_stamp_geometry

Attributes = dict[str, Any]


def read_bag(
    id: str, path: Path, slide_mpp: float | None = None, tile_microns: float | None = None, max_bytes: float = math.inf
) -> ForeignBag:
    """Read and check one file. Whatever is wrong with it is a SlideError, and no code in a pickle is ever run.

    Args:
        id: The slide's id.
        path: An .h5 or .pt file.
        slide_mpp: The slide's microns per pixel, if the user gave it.
        tile_microns: A tile's side, for a STAMP file that does not state it.
        max_bytes: A file with more data than this is refused before it is read.
    """
    if path.parent.name.startswith("slide_features_"):
        raise slide_level_error(path)
    if not path.is_file():
        raise SlideError(f"{path} is not a file. If it is a link, restore the file that it points to.")
    try:
        if path.suffix.lower() in TORCH_SUFFIXES:
            return _read_torch(id, path, slide_mpp, max_bytes)
        return _read_h5(id, path, slide_mpp, tile_microns, max_bytes)
    except SlideError:
        raise
    except MemoryError as error:
        raise too_large_error(path) from error
    except Exception as error:  # HDF5, torch and zip each have many ways to fail on a damaged file.
        raise SlideError(f"{path} is not a readable feature file ({error}). Copy or extract it again.") from error


def too_large_error(path: Path) -> SlideError:
    return SlideError(f"{path} is too large for the memory here. Import it on a machine, or in a job, with more.")


def lacks_tile_microns(path: Path) -> bool:
    """Tell whether this is a STAMP file that does not state its tiles' size."""
    if not (path.is_file() and h5py.is_hdf5(path)):
        return False
    try:
        with h5py.File(path, "r") as h5:
            root = read_attributes(h5)
            return _is_stamp(feature_dataset(h5), root) and not states_tile_size(root)
    except (OSError, RuntimeError):
        return False


def read_attributes(node: h5py.HLObject) -> Attributes:
    """Return the attributes that JSON can hold: text, numbers and lists of numbers."""
    plain: Attributes = {}
    for name, value in node.attrs.items():
        if isinstance(value, str):
            plain[name] = value.encode(errors="replace").decode()
        elif isinstance(value, bytes):
            plain[name] = value.decode(errors="replace")
        elif np.asarray(value).dtype.kind in "biuf" and np.isfinite(value).all():
            plain[name] = np.asarray(value).tolist()
    return plain


def _read_torch(id: str, path: Path, slide_mpp: float | None, max_bytes: float) -> ForeignBag:
    if path.stat().st_size > max_bytes:
        raise too_large_error(path)
    content = _load_tensors(path)
    named = content if isinstance(content, dict) else {"features": content}
    stored = next((named[key] for key in FEATURE_DATASETS if key in named), None)
    features = checked_features(path, _as_array(path, stored))
    bag = ForeignBag(id, features, slide_mpp=slide_mpp, source="pt")
    if named.get("coords") is not None:
        coords = checked_pixels(path, _as_array(path, named["coords"]), len(features))
        return replace(bag, coords=coords).with_inferred_footprint()
    if is_slideflow_bag(path):
        return with_slideflow_geometry(bag, path)
    if (path.parent.parent / "h5_files" / f"{path.stem}.h5").is_file():
        return bag.with_warning("The .pt files have no coordinates; import h5_files beside them to get those.")
    return bag


def _load_tensors(path: Path) -> Any:
    import torch

    # TRIDENT saves a NumPy array. These names rebuild arrays of numbers and nothing else.
    rebuild = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [np.ndarray, np.dtype, rebuild, (rebuild, "numpy.core.multiarray._reconstruct")]
    allowed += [type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8")]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError) as error:
        if "can't allocate memory" in str(error):
            raise too_large_error(path) from error
        raise SlideError(
            f"{path} is damaged, or holds Python objects, which are never loaded because they can run code. "
            "Save the features as one plain tensor [tiles, width]."
        ) from error


def _as_array(path: Path, value: Any) -> np.ndarray:
    import torch

    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
    if isinstance(value, np.ndarray):
        return value
    raise SlideError(f"{path} holds no tensor of features. Save them as one plain tensor [tiles, width].")


def _read_h5(id: str, path: Path, slide_mpp: float | None, tile_microns: float | None, max_bytes: float) -> ForeignBag:
    with h5py.File(path, "r") as h5:
        name = feature_dataset(h5)
        if name is None:
            raise SlideError(f"{path} has no dataset called {' or '.join(FEATURE_DATASETS)}. Give a feature file.")
        root = read_attributes(h5)
        if root.get("feat_type", "tile") != "tile":
            raise slide_level_error(path)
        if sum(h5[dataset].nbytes for dataset in (name, "coords") if dataset in h5) > max_bytes:
            raise too_large_error(path)
        features = checked_features(path, np.asarray(h5[name][()]))
        of_features = read_attributes(h5[name])
        coords = np.asarray(h5["coords"][()]) if "coords" in h5 else None
        of_coords = read_attributes(h5["coords"]) if "coords" in h5 else {}

    bag = ForeignBag(id, features, slide_mpp=slide_mpp)
    if _is_stamp(name, root):
        return with_stamp_geometry(bag, path, coords, root, tile_microns)
    if coords is not None:
        bag = replace(bag, coords=checked_pixels(path, coords, len(features)))
    if "patch_size_level0" in of_coords or "encoder" in of_features:
        return _with_trident_geometry(bag, of_coords, of_features)
    return _with_clam_geometry(bag, path, of_coords)


def _is_stamp(dataset: str | None, root: Attributes) -> bool:
    return dataset != "features" or "unit" in root


def _with_trident_geometry(bag: ForeignBag, of_coords: Attributes, of_features: Attributes) -> ForeignBag:
    magnification = of_coords.get("target_magnification")
    bag = replace(
        bag,
        source="trident",
        footprint=stated_size(of_coords.get("patch_size_level0")),
        tile_size=stated_size(of_coords.get("patch_size")),
        mpp=10 / float(magnification) if magnification else None,
        encoder=str(of_features["encoder"]) if "encoder" in of_features else None,
        extra={"coords_attributes": of_coords, "features_attributes": of_features},
    )
    return bag if bag.footprint else bag.with_inferred_footprint()


def _with_clam_geometry(bag: ForeignBag, path: Path, of_coords: Attributes) -> ForeignBag:
    bag = replace(bag, source="clam")
    if bag.coords is None:
        return bag
    patches = of_coords if "patch_size" in of_coords else _clam_patches(path, bag.coords)
    downsample = np.ravel(patches.get("downsample", 1 if patches.get("patch_level") == 0 else 0))[0]
    tile_size = stated_size(patches.get("patch_size"))
    if not tile_size or not downsample or patches.get("custom_downsample", 1) != 1:
        return bag.with_inferred_footprint()
    footprint = tile_size * round(downsample)  # CLAM spaces tiles by a whole downsample.
    mpp = bag.slide_mpp * footprint / tile_size if bag.slide_mpp else None
    return replace(bag, footprint=footprint, tile_size=tile_size, mpp=mpp, extra={"coords_attributes": patches})


def _clam_patches(path: Path, coords: np.ndarray) -> Attributes:
    """Return the attributes of the patches file that these tiles came from, if it lies nearby."""
    for folder in path.absolute().parents[1:3]:
        file = folder / "patches" / f"{path.stem}.h5"
        if file.is_file() and h5py.is_hdf5(file):
            with h5py.File(file, "r") as h5:
                # A patches folder may be left from a tiling with other settings.
                if "coords" in h5 and np.array_equal(h5["coords"][()], coords):
                    return read_attributes(h5["coords"])
    return {}
