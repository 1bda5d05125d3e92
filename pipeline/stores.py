"""Telling a sound feature store from a damaged one, and committing a finished one."""

import os
from contextlib import suppress
from pathlib import Path

from wsi_pipeline.files import Record, check_format, read_record, remove
from wsi_pipeline.stages.extract.store import DamagedStore, SlideFeatures, data_files, read_store


def store_attributes(store: Path) -> Record | None:
    attributes = (read_record(store / "zarr.json") or {}).get("attributes")
    return check_format(attributes, store) if attributes and "identity" in attributes else None


def sound_attributes(store: Path) -> Record | None:
    """Return a store's attributes if it is whole.

    The attributes are written last. A chunk with a later date was copied or changed, and is read to find out which.
    """
    if not (attributes := store_attributes(store)):
        return None
    try:
        sealed, touched = (store / "zarr.json").stat().st_mtime_ns, False
        for name, size in data_files(attributes).items():
            found = (store / name).stat()
            if size not in (None, found.st_size):
                return None
            touched |= found.st_mtime_ns > sealed
        if touched:
            read_store(store)
            with suppress(OSError):  # The folder may be read-only.
                os.utime(store / "zarr.json")
    except (FileNotFoundError, DamagedStore):
        return None
    return attributes


def load_features(store: Path) -> SlideFeatures:
    """Read a store. One that proves damaged is backdated, which makes the next check read it and reject it."""
    try:
        return read_store(store)
    except DamagedStore as error:
        with suppress(OSError):
            os.utime(store / "zarr.json", (0, 0))
        raise DamagedStore(f"{error}. Repeat the `run`, `extract` or `import` that made it, to rebuild it.") from error


def commit_store(partial: Path, store: Path) -> None:
    """Give a complete store its final name. The caller holds the slide's lock."""
    for leftover in [*partial.rglob("*.partial"), partial / "progress.json"]:
        remove(leftover)
    (store / "zarr.json").unlink(missing_ok=True)  # First, so that a half-removed store is no store.
    remove(store)
    partial.rename(store)
