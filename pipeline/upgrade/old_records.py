"""Reading the records of formats 1 and 2 as plain JSON, and telling whether they are intact."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from wsi_pipeline.stages.common.digests import digest

Json = dict[str, Any]
Migration = Callable[[Json, Path], Json]
"""Takes a record and the path of its file, and returns the record in the next format."""

WITHOUT_CHECKSUM = {"scores", "checkpoint"}

# A store's checksum covers only these attributes, since users may add their own.
STORE_FIELDS = {
    "format", "files", "source", "fingerprint", "fallback_mpp", "warnings", "identity", "settings", "tiles", "width",
    "dtype", "has_coords", "footprint", "slide_mpp",
}  # fmt: skip
EXTRACTED_STORE_FIELDS = STORE_FIELDS | {
    "preprocessing", "reading", "precision", "version", "feature_set", "tissue_key", "size", "bounds", "reader",
    "damaged_coords",
}  # fmt: skip
IMPORTED_STORE_FIELDS = STORE_FIELDS | {"foreign"}


def is_intact(kind: str, data: Json) -> bool:
    """Check a record of format 1 or 2 against its own checksum. Format 1 had none."""
    if data["format"] == 1:
        return "checksum" not in data
    if data["format"] != 2:
        return False
    if kind in WITHOUT_CHECKSUM:
        return True
    if kind == "store":
        covered = IMPORTED_STORE_FIELDS if "foreign" in data else EXTRACTED_STORE_FIELDS
    else:
        covered = data.keys() - {"checksum"}
    return data.get("checksum") == digest({name: data[name] for name in covered if name in data})


def read_old_record(kind: str, path: Path) -> Json | None:
    """Return a record of format 1 or 2 as it was written, or None if it is absent, damaged or of a later format."""
    try:
        data = json.loads(path.read_bytes())
        if kind == "store":
            data = data["attributes"]
        return data if is_intact(kind, data) else None
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
