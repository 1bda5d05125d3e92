"""Where a slide is: a path on a disk, or an address in object storage that behaves like one."""

import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Literal
from urllib.parse import quote, unquote

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.slides.remote import requests as remote
from wsi_pipeline.stages.slides.remote.redaction import without_secrets

_ADDRESS = re.compile(r"(https?|s3|gs|gcs)://?(.+)", re.IGNORECASE | re.DOTALL)  # pathlib drops a slash


@dataclass(frozen=True, repr=False)
class Remote:
    """A file or folder behind fsspec. Only `url` holds its secrets: as text, it has none.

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
        return unquote(name).replace("/", "_") if remote.is_web(self.url) else name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "Remote":
        path, query = remote.split_query(self.url)
        return Remote(path.rpartition("/")[0] + query) if path.count("/") > 2 else self

    def __truediv__(self, relative: str) -> "Remote":
        """What lies below a folder has the folder's credentials."""
        place = self
        for name in PurePosixPath(relative).parts:
            path, query = remote.split_query(place.url)
            place = (
                place.parent
                if name == ".."
                else Remote(f"{path}/{quote(name) if remote.is_web(path) else name}{query}")
            )
        return place

    def exists(self) -> bool:
        return self._facts() is not None

    def is_dir(self) -> bool:
        return bool((facts := self._facts()) and facts.is_folder)

    def is_file(self) -> bool:
        return bool((facts := self._facts()) and not facts.is_folder)

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        """For small files, such as a manifest. Slides go through `open_bytes`."""
        return io.BytesIO(self.read_bytes())

    def read_bytes(self) -> bytes:
        return remote.fetch_whole(self.url)

    def _facts(self) -> remote.Facts | None:
        try:
            return remote.facts(self.url)
        except remote.Missing:
            return None


Location = Path | Remote


def locate(source: str | os.PathLike[str]) -> Location:
    """Turn what the user typed, or what the roster noted, into a location."""
    text = os.fspath(source)
    if address := _ADDRESS.fullmatch(text):
        path, query = remote.split_query(f"{address[1].lower()}://{address[2]}")
        url = path.rstrip("/") + query
        if not remote.is_web(url) and without_secrets(url) != url:
            raise UsageError(
                f"{without_secrets(url)}: put a bucket's credentials in the environment, not in its address."
            )
        # A signature covers the address as it was encoded, so only what is not yet encoded is touched.
        return Remote(quote(url.partition("#")[0], safe="%/:?[]@!$&'()*+,;=") if remote.is_web(url) else url)
    if re.match(r"[a-z][a-z0-9]+://", text, re.IGNORECASE):
        raise UsageError(
            f"{without_secrets(text)}: give a path, or an address that starts with s3://, gs:// or https://."
        )
    return Path(text).expanduser()


def absolute(path: Location) -> Location:
    return Path(os.path.abspath(path)) if isinstance(path, Path) else path  # noqa: PTH100 (keeps links' names)


def ancestors(path: Location) -> Iterator[Location]:
    path = absolute(path)
    while path != path.parent:
        yield (path := path.parent)


def children(folder: Location) -> list[tuple[Location, bool]]:
    """Return what a folder holds, in order of name, and whether each is a folder."""
    if isinstance(folder, Remote):
        return [(folder / name, is_folder) for name, is_folder in sorted(remote.listing(folder.url).items())]
    with os.scandir(folder) as entries:
        return [(folder / entry.name, entry.is_dir()) for entry in sorted(entries, key=lambda entry: entry.name)]
