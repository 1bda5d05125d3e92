"""What Slideflow keeps beside its .pt bags.

`<slide>.index.npz` (or `.npy`) holds each tile's centre as (x, y) in level-0 pixels. `bags_config.json` describes the
encoder and the tiles of the whole folder: `tile_px`, and `tile_um` as microns or as a magnification such as "20x".
"""

import json
import zipfile
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.extract.interchange.bag import ForeignBag, checked_pixels, commonest_gap, stated_size

CONFIG = "bags_config.json"
# The arguments that tell apart encoders of one class.
TELLING_ARGUMENTS = ("model_name", "size", "weights", "ckpt", "path", "layers")


def is_slideflow_bag(path: Path) -> bool:
    return path.with_name(CONFIG).is_file() or _index_file(path) is not None


def with_slideflow_geometry(bag: ForeignBag, path: Path) -> ForeignBag:
    """Give the bag of the .pt file at `path` the encoder, the tile size and the positions that lie beside it."""
    config = _read_config(path.with_name(CONFIG))
    tile_size = stated_size(config.get("tile_px"))
    tile_microns = _tile_microns(config.get("tile_um"), tile_size)
    bag = replace(
        bag,
        source="slideflow",
        encoder=_encoder_name(config),
        tile_size=tile_size,
        mpp=tile_microns / tile_size if tile_microns and tile_size else None,
    )
    index = _index_file(path)
    if index is None:
        return bag.with_warning("Some Slideflow bags have no .index.npz beside them, and so no coordinates.")
    centres = checked_pixels(index, _read_index(index), len(bag.features))
    footprint = _footprint(centres, tile_microns, bag.slide_mpp)
    if footprint is None or not centres.any():  # Tiles that were cut with no locations are all at zero.
        return bag.with_warning("Some .index.npz files give no tile grid, so their bags have no coordinates.")
    return replace(bag, coords=centres - footprint // 2, footprint=footprint)


def _index_file(path: Path) -> Path | None:
    candidates = (path.with_suffix(suffix) for suffix in (".index.npz", ".index.npy"))
    return next((file for file in candidates if file.is_file()), None)


def _read_index(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else content["arr_0"]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise SlideError(f"{path} is not a readable list of tile positions. Copy it again, or remove it.") from error


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise SlideError(f"{path} is not readable ({error}). Copy it again, or remove it.") from error


def _tile_microns(tile_um: float | str | None, tile_size: int | None) -> float | None:
    if not isinstance(tile_um, str):
        return tile_um
    magnification = float(tile_um.lower().removesuffix("x"))
    return tile_size * 10 / magnification if tile_size else None


def _footprint(centres: np.ndarray, tile_microns: float | None, slide_mpp: float | None) -> int | None:
    """Return a tile's side in level-0 pixels. It is one stride, or a whole number of them where tiles overlap."""
    stride = commonest_gap(centres)
    if not (tile_microns and slide_mpp):
        return stride
    # One resolution is given for a whole cohort, so this is near each slide's own, and the stride is exact.
    nominal = tile_microns / slide_mpp
    strides = round(nominal / stride) if stride else 0
    return strides * stride if stride and strides else int(nominal)


def _encoder_name(config: dict[str, Any]) -> str | None:
    """Name the encoder by its class, the arguments that choose its weights, and any stain normalisation."""
    extractor = config.get("extractor")
    if not extractor:
        return None
    arguments = extractor.get("kwargs") or {}
    parts = [extractor["class"].rpartition(".")[2]]
    # A file's folder differs between machines, and its name does not.
    parts += [PurePosixPath(str(arguments[name])).name for name in TELLING_ARGUMENTS if arguments.get(name)]
    if config.get("normalizer"):
        parts.append(config["normalizer"]["method"])
    return "-".join(parts)
