"""Recognising a Zarr folder, without loading zarr."""

import json
from contextlib import suppress
from typing import Any

from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.stages.slides.remote.requests import Missing
from wsi_pipeline.stages.slides.remote.retrying import Unreachable, patiently

MARKS = ("zarr.json", ".zattrs", ".zgroup", ".zarray")


def read_if_there(path: Location) -> bytes | None:
    with suppress(FileNotFoundError, NotADirectoryError, Missing):
        return patiently(path.read_bytes)
    return None


def attributes(folder: Location) -> dict[str, Any]:
    """Return a group's OME attributes, in either version of Zarr."""
    if document := read_if_there(folder / "zarr.json"):
        found = json.loads(document).get("attributes", {})
    else:
        found = json.loads(read_if_there(folder / ".zattrs") or "{}")
    return found.get("ome", found)


def may_be_a_slide(folder: Location) -> bool:
    try:
        return not attributes(folder).keys().isdisjoint(("multiscales", "bioformats2raw.layout", "plate"))
    except (ValueError, AttributeError, OSError, Unreachable):
        return True  # It fails later, alone, with the cause.
