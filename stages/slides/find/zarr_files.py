"""The files of an OME-Zarr folder (versions 0.1 to 0.5), on a disk or remote. No folder is ever listed."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.stages.slides.remote.requests import Missing, Refused
from wsi_pipeline.stages.slides.remote.retrying import Unreachable, with_retries

METADATA_FILES = ("zarr.json", ".zattrs", ".zgroup", ".zarray")
NOT_THERE = (FileNotFoundError, NotADirectoryError, Missing)

Read = TypeVar("Read")


@dataclass(frozen=True)
class Pyramid:
    """One image of the folder. `multiscale` is its entry among the `attributes` of the group in `folder`."""

    folder: Location
    attributes: dict[str, Any]
    multiscale: dict[str, Any]

    @property
    def levels(self) -> list[Location]:
        """The folder of each level's array, finest first."""
        return [self.folder / dataset["path"] for dataset in self.multiscale["datasets"]]


class ZarrFolder:
    """Reads the files below `root`. Zarr gives an absent file a meaning, so only one that is surely absent is None."""

    def __init__(self, root: Location) -> None:
        self.root = root

    def if_there(self, read: Callable[[], Read]) -> Read | None:
        """Return what a read of one of the folder's files returns, or None if there is no such file."""
        try:
            return with_retries(read)
        except NOT_THERE:
            return None
        except Refused:
            # A bucket that may not be listed refuses absent keys. It is real only if a present key is refused too.
            self._root_metadata.read_bytes()
            return None

    def attributes(self, group: Location) -> dict[str, Any]:
        """Return a group's OME attributes, in either version of Zarr."""
        document = self.if_there((group / "zarr.json").read_bytes)
        if document:
            found = json.loads(document).get("attributes", {})
        else:
            found = json.loads(self.if_there((group / ".zattrs").read_bytes) or "{}")
        return found.get("ome", found)

    def may_be_a_slide(self) -> bool:
        try:
            return not self.attributes(self.root).keys().isdisjoint(("multiscales", "bioformats2raw.layout", "plate"))
        except (ValueError, AttributeError, OSError, Unreachable):
            return True  # It fails later, alone, with the cause.

    def pyramids(self) -> list[Pyramid]:
        """Return the folder's images, in order."""
        pyramids = []
        for group, attributes in self._image_groups():
            # Several entries that start from one array are one image, reduced in several ways.
            by_first_array = {entry["datasets"][0]["path"]: entry for entry in reversed(attributes["multiscales"])}
            pyramids += [Pyramid(group, attributes, entry) for entry in reversed(by_first_array.values())]
        return pyramids

    def _image_groups(self) -> list[tuple[Location, dict[str, Any]]]:
        top = self.attributes(self.root)
        if "plate" in top:
            raise SlideError("it is an OME-Zarr plate of many wells, not a slide. Give the folder of one image.")
        if "multiscales" in top:
            return [(self.root, top)]
        groups: list[tuple[Location, dict[str, Any]]] = []
        while True:  # bioformats2raw keeps a file's images in numbered folders.
            group = self.root / str(len(groups))
            attributes = self.attributes(group)
            if "multiscales" not in attributes:
                break
            groups.append((group, attributes))
        if not groups:
            raise SlideError(
                "it is not OME-Zarr, or is still being copied: no multiscales are listed there. "
                "Check the path, or convert the slide."
            )
        return groups

    @cached_property
    def _root_metadata(self) -> Location:
        """A file that is known to be there."""
        refusal = None
        for name in METADATA_FILES:
            try:
                (self.root / name).read_bytes()
            except NOT_THERE:
                continue
            except Refused as error:
                refusal = refusal or error
            else:
                return self.root / name
        raise refusal or Refused(f"access to {self.root} is refused. Check the address and your credentials.")
