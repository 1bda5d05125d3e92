"""Finding the one set of feature files in another tool's folder."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import h5py

from wsi_pipeline.stages.common.errors import UsageError, listing

H5_SUFFIXES = (".h5", ".hdf5")
TORCH_SUFFIXES = (".pt", ".pth")
FEATURE_DATASETS = ("features", "feats", "patch_embeddings")


class Header(NamedTuple):
    """What an HDF5 file says of itself."""

    has_features: bool
    encoder: str | None = None


def find_bags(folder: Path) -> dict[str, Path]:
    """Return the feature file of each slide, by id, from any level of another tool's folder."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Give the folder that holds the .h5 or .pt feature files.")
    encoders = _feature_files(folder)
    if not encoders:
        raise UsageError(
            f"{folder} holds no tile features: no .pt file, and no .h5 file with a dataset called "
            f"{' or '.join(FEATURE_DATASETS)}. Give the folder that the feature extraction wrote."
        )

    sets = {_set_folder(file.relative_to(folder)) for file in encoders} - {None}
    if len(sets) > 1:
        raise UsageError(
            f"{folder} holds several sets of features: {listing(sorted(map(str, sets)))}. Import one of them."
        )
    if len(set(encoders.values()) - {None}) > 1:
        places = {f"{file.parent.relative_to(folder)} ({name})" for file, name in encoders.items() if name}
        raise UsageError(
            f"{folder} holds features of several encoders: {listing(sorted(places))}. Import one at a time."
        )

    by_id = defaultdict(list)
    for file in encoders:
        by_id[printable(file.stem)].append(file)
    repeated = sorted(name for name, found in by_id.items() if len(found) > 1)
    if repeated:
        places = {str(file.parent.relative_to(folder)) for name in repeated for file in by_id[name]}
        raise UsageError(
            f"{folder} holds more than one file for {listing(repeated, 3)}, in {listing(sorted(places))}. "
            "Import one of these subfolders, or rename the files."
        )
    return {name: by_id[name][0] for name in sorted(by_id)}


def walk_bag_files(folder: Path) -> Iterator[Path]:
    """Yield every HDF5 and PyTorch file. Links are followed: cohorts on clusters are often assembled from them."""
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith((".", "slide_features_")) and Path(parent, name).resolve() not in visited
        ]
        for name in names:
            if not name.startswith(".") and name.lower().endswith(H5_SUFFIXES + TORCH_SUFFIXES):
                yield Path(parent, name)


def feature_dataset(h5: h5py.File) -> str | None:
    """Return the name of the dataset that holds a file's features."""
    return next((name for name in FEATURE_DATASETS if name in h5), None)


def printable(text: str) -> str:
    """Spell out the bytes of a file's name that are not UTF-8, which no record or terminal would take."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _feature_files(folder: Path) -> dict[Path, str | None]:
    """Return the files that hold features, each with the encoder that it names. An .h5 file hides its .pt twin."""
    files = sorted(walk_bag_files(folder))
    headers = {file: _read_header(file) for file in files if file.suffix.lower() in H5_SUFFIXES}
    encoders = {file: header.encoder for file, header in headers.items() if header.has_features}
    twins = {_without_format(file) for file in encoders}
    for file in files:
        if file.suffix.lower() in TORCH_SUFFIXES and _without_format(file) not in twins:
            encoders[file] = None
    return encoders


def _without_format(file: Path) -> tuple[str, ...]:
    """Return what an .h5 file and its .pt twin have in common."""
    return tuple("pt_files" if part == "h5_files" else part for part in file.with_suffix("").parts)


def _set_folder(relative: Path) -> Path | None:
    """Return the folder that stands for one encoder in TRIDENT's and MambaMIL's layouts."""
    for parent in relative.parents:
        if parent.name.startswith("features_") or parent.parent.name == "pt_files":
            return parent
    return None


def _read_header(file: Path) -> Header:
    # A damaged bag stays in the list, to fail under its own name when it is read.
    damaged = Header(has_features=file.parent.name != "patches")
    if not file.is_file():
        return damaged
    try:
        with h5py.File(file, "r") as h5:
            name = feature_dataset(h5)
            if name is None:
                return Header(has_features=False)
            encoder = h5[name].attrs.get("encoder", h5.attrs.get("extractor"))
            return Header(has_features=True, encoder=None if encoder is None else str(encoder))
    except Exception:  # HDF5 has many ways to fail on a damaged file.
        return damaged
