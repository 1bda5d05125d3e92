"""Where a slide is: a path on a disk, or a remote address that behaves like one."""

import glob
import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.slides.remote import requests
from wsi_pipeline.stages.slides.remote.redaction import without_secrets

ADDRESS = re.compile(r"(https?|s3|gs|gcs)://?(.+)", re.IGNORECASE | re.DOTALL)  # pathlib drops a slash


@dataclass(frozen=True, repr=False)
class Remote:
    """A file or folder on a web server or in a bucket, with the part of pathlib's interface that slides need.

    Only `url` holds its password or signature: as text, it has none. What lies above or below it has the same ones.
    A DICOM file carries the files of its `series`, since each may have a signature of its own.
    """

    url: str
    series: tuple["Remote", ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        return without_secrets(self.url)

    __repr__ = __str__

    @property
    def name(self) -> str:
        name = str(self).rpartition("/")[2]
        return unquote(name).replace("/", "_") if requests.is_web(self.url) else name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "Remote":
        path, query = requests.split_query(self.url)
        is_root = path.count("/") <= 2
        return self if is_root else Remote(path.rpartition("/")[0] + query)

    def __truediv__(self, relative: str) -> "Remote":
        place = self
        for name in PurePosixPath(relative).parts:
            path, query = requests.split_query(place.url)
            encoded = quote(name) if requests.is_web(path) else name
            place = place.parent if name == ".." else Remote(f"{path}/{encoded}{query}")
        return place

    def exists(self) -> bool:
        return self._info() is not None

    def is_dir(self) -> bool:
        info = self._info()
        return info is not None and info.is_folder

    def is_file(self) -> bool:
        info = self._info()
        return info is not None and not info.is_folder

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        """Fetch a small file, such as a manifest. Slides go through `open_bytes`."""
        return io.BytesIO(self.read_bytes())

    def read_bytes(self) -> bytes:
        return requests.fetch_whole(self.url)

    def _info(self) -> requests.ObjectInfo | None:
        try:
            return requests.object_info(self.url)
        except requests.Missing:
            return None


Location = Path | Remote


class Entry(NamedTuple):
    """Something that a folder holds or a pattern matches."""

    path: Location
    is_folder: bool


def locate(source: str | os.PathLike[str]) -> Location:
    """Turn a path or an address, as the user typed it, into a location."""
    text = os.fspath(source)
    address = ADDRESS.fullmatch(text)
    if not address:
        if re.match(r"[a-z][a-z0-9]+://", text, re.IGNORECASE):
            raise UsageError(
                f"{without_secrets(text)}: give a path, or an address that starts with s3://, gs:// or https://."
            )
        return Path(text).expanduser()
    path, query = requests.split_query(f"{address[1].lower()}://{address[2]}")
    url = path.rstrip("/") + query
    if requests.is_web(url):
        # A signature covers the address as it was encoded, so only what is not yet encoded is touched.
        return Remote(quote(url.partition("#")[0], safe="%/:?[]@!$&'()*+,;="))
    if without_secrets(url) != url:
        raise UsageError(f"{without_secrets(url)}: put a bucket's credentials in the environment, not in its address.")
    return Remote(url)


def absolute(path: Location) -> Location:
    return Path(os.path.abspath(path)) if isinstance(path, Path) else path  # noqa: PTH100 (keeps links' names)


def ancestors(path: Location) -> Iterator[Location]:
    """Yield the folders that hold a path, nearest first."""
    path = absolute(path)
    while path != path.parent:
        path = path.parent
        yield path


def children(folder: Location) -> list[Entry]:
    """Return what a folder holds, in order of name."""
    if isinstance(folder, Remote):
        found = requests.list_folder(folder.url)
    else:
        with os.scandir(folder) as entries:
            found = {entry.name: entry.is_dir() for entry in entries}
    return [Entry(folder / name, found[name]) for name in sorted(found)]


def matches(pattern: Location, is_closed: Callable[[Location], bool]) -> list[Entry]:
    """Return what a glob pattern matches, in order, apart from the contents of folders for which `is_closed` holds."""
    if isinstance(pattern, Path):
        paths = sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207 (it may be absolute)
        return [Entry(path, path.is_dir()) for path in paths if not any(map(is_closed, ancestors(path)))]
    root = pattern
    parts: list[str] = []
    while glob.has_magic(str(root).split("/", 3)[-1]) and root != root.parent:
        parts.insert(0, root.name)
        root = root.parent
    return _remote_matches(root, "/".join(parts), is_closed) if parts else []


def _remote_matches(root: Remote, pattern: str, is_closed: Callable[[Location], bool]) -> list[Entry]:
    from fsspec import AbstractFileSystem

    class Folder(AbstractFileSystem):
        """Lets fsspec's glob list `root` through our requests, which sign and retry."""

        cachable = False

        def info(self, path: str, **_: Any) -> dict[str, Any]:
            return {"name": path, "type": "directory"}

        def ls(self, path: str, **_: Any) -> list[dict[str, Any]]:
            entries = [] if is_closed(root / path) else children(root / path)
            return [
                {"name": str(PurePosixPath(path, child.name)), "type": "directory" if is_folder else "file"}
                for child, is_folder in entries
                if not child.name.startswith(".")
            ]

    found = Folder().glob(pattern, detail=True)
    return [Entry(root / name, found[name]["type"] == "directory") for name in sorted(found)]
