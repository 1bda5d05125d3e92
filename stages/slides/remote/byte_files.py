"""A file's bytes by offset, from a disk or by range requests. Any thread may read, and an outage is waited out."""

import io
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from cachetools import LRUCache

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.remote import requests
from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.stages.slides.remote.retrying import Unreachable, with_retries
from wsi_pipeline.stages.slides.remote.scratch import ScratchFolder, copy_slide

CACHE_BYTES = 64 << 20
LARGEST_REQUEST = 4 << 20
LARGEST_GAP = 1 << 10  # bytes between two spans that still share a request
STREAM_BUFFER = 16 << 10

_request_threads = ThreadPoolExecutor(16)


class Span(NamedTuple):
    """A stretch of a file."""

    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class ByteFile(ABC):
    """An open file of `size` bytes."""

    size: int

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes, or fewer at the end of the file."""

    def prefetch(self, spans: Iterable[Span]) -> None:  # noqa: B027 (a disk needs no notice)
        """Give notice of reads, so that they can be fetched together."""

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        """Lend a file object to a parser. Parsers take a failed read for a bad header, so it is raised again after."""
        raw = _Stream(self)
        try:
            yield io.BufferedReader(raw, STREAM_BUFFER)
        finally:
            if raw.failure:
                raise raw.failure


@contextmanager
def open_bytes(path: Location) -> Iterator[ByteFile]:
    """Open a file wherever it is. One on a web server that takes no range requests is downloaded first."""
    if isinstance(path, Path):
        with closing(with_retries(lambda: _DiskFile(path))) as file:
            yield file
        return
    version = requests.object_info(path.url)
    if version.is_folder:
        raise Unreachable(f"{path} is a folder or a web page, such as a login form. Give the file's own address.")
    if version.takes_ranges:
        yield _RemoteFile(path.url, version)
    else:
        with ScratchFolder() as scratch, open_bytes(copy_slide(path, [], scratch.path)) as copy:
            yield copy


class _DiskFile(ByteFile):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("rb", buffering=0)
        self.size = os.fstat(self._file.fileno()).st_size

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)  # A damaged header may ask for anything.
        if size <= 0:
            return b""
        return with_retries(lambda: os.pread(self._file.fileno(), size, offset), self._reopen)

    def close(self) -> None:
        self._file.close()

    def _reopen(self) -> None:
        with self._path.open("rb") as file:
            os.dup2(file.fileno(), self._file.fileno(), inheritable=False)  # Other threads hold the same number.


class _RemoteFile(ByteFile):
    """One version of a remote file. A request costs far more than its bytes, so neighbouring spans share one."""

    def __init__(self, url: str, version: requests.ObjectInfo) -> None:
        self.size = version.size or 0
        self._url = url
        self._version = version
        self._cache = LRUCache[Span, bytes](CACHE_BYTES, getsizeof=len)
        self._lock = threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        span = Span(offset, min(size, self.size - offset))
        if span.size <= 0:
            return b""
        with self._lock:
            cached = self._cache.get(span)
        return cached or self._fetch([span])

    def prefetch(self, spans: Iterable[Span]) -> None:
        groups: list[list[Span]] = []
        for span in sorted(set(spans)):
            if not span.size or span.end > self.size or span in self._cache:
                continue
            if groups and _can_join(groups[-1], span):
                groups[-1].append(span)
            else:
                groups.append([span])
        for _ in _request_threads.map(self._fetch, groups):
            pass

    def _fetch(self, group: list[Span]) -> bytes:
        start = group[0].offset
        data = requests.fetch_range(self._url, self._version, start, max(span.end for span in group) - start)
        with self._lock:
            for span in group:
                if span.size <= CACHE_BYTES:
                    self._cache[span] = data[span.offset - start : span.end - start]
        return data


def _can_join(group: list[Span], span: Span) -> bool:
    return span.offset - group[-1].end <= LARGEST_GAP and span.offset - group[0].offset <= LARGEST_REQUEST


class _Stream(io.RawIOBase):
    """A ByteFile as a file object, which remembers the first read that failed."""

    name = ""  # pydicom asks for it

    def __init__(self, file: ByteFile) -> None:
        self._file = file
        self._position = 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self.failure:
            raise self.failure
        try:
            data = self._file.read(self._position, len(buffer))
        except (SlideError, OSError) as error:
            self.failure = error
            raise
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
