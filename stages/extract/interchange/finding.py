"""Finding the one set of feature files in another tool's folder."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import h5py

from wsi_pipeline.stages.common.errors import UsageError, listing

H5_SUFFIXES = (".h5", ".hdf5")
TORCH_SUFFIXES = (".pt", ".pth")
FEATURE_DATASETS = ("features", "feats", "patch_embeddings")


def find_bags(folder: Path) -> dict[str, Path]:
    """Return the feature file of each slide, by id, from any level of a CLAM, TRIDENT or STAMP tree."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Give the folder that holds the .h5 or .pt feature files.")
    files = sorted(_walk(folder))
    peeked = {file: _peek(file) for file in files if file.suffix.lower() in H5_SUFFIXES}
    encoders = {file: encoder for file, (has_features, encoder) in peeked.items() if has_features}
    twins = {_without_format(file) for file in encoders}
    encoders |= {f: None for f in files if f.suffix.lower() in TORCH_SUFFIXES and _without_format(f) not in twins}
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
        by_id[file.stem].append(file)
    if repeated := sorted(name for name, found in by_id.items() if len(found) > 1):
        places = {str(file.parent.relative_to(folder)) for name in repeated for file in by_id[name]}
        raise UsageError(
            f"{folder} holds more than one file for {listing(repeated, 3)}, in {listing(sorted(places))}. "
            "Import one of these subfolders, or rename the files."
        )
    return {name: by_id[name][0] for name in sorted(by_id)}


def _walk(folder: Path) -> Iterator[Path]:
    """Yield possible bags. Links are followed, since cohorts on clusters are often assembled from them."""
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


def _without_format(file: Path) -> tuple[str, ...]:
    """Return what an .h5 file and its .pt twin have in common."""
    return tuple("pt_files" if part == "h5_files" else part for part in file.with_suffix("").parts)


def _set_folder(relative: Path) -> Path | None:
    """Return the folder that stands for one encoder in TRIDENT's and MambaMIL's layouts."""
    for parent in relative.parents:
        if parent.name.startswith("features_") or parent.parent.name == "pt_files":
            return parent
    return None


def _peek(file: Path) -> tuple[bool, str | None]:
    """Tell whether a file holds features, and which encoder it names."""
    try:
        with h5py.File(file, "r") as h5:
            name = next((name for name in FEATURE_DATASETS if name in h5), None)
            if name is None:
                return False, None
            encoder = h5[name].attrs.get("encoder", h5.attrs.get("extractor"))
            return True, None if encoder is None else str(encoder)
    except (OSError, KeyError):
        # A damaged bag stays in the list, to fail under its own name when it is read.
        return file.parent.name != "patches", None
