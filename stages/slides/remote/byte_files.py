"""A file's bytes by offset, from a disk or by range requests. Any thread may read, and an outage is waited out."""

import io
import os
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.remote import requests as remote
from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.stages.slides.remote.retrying import Unreachable, patiently
from wsi_pipeline.stages.slides.remote.scratch import scratch_copy

KEPT_BYTES, REQUEST_BYTES, GAP_BYTES, HEADER_BYTES = 64 << 20, 4 << 20, 1 << 10, 16 << 10

Span = tuple[int, int]
"""An offset and a size."""

_requests = ThreadPoolExecutor(16)


class ByteFile(ABC):
    size: int

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Return fewer bytes only at the end of the file."""

    def expect(self, spans: Iterable[Span]) -> None:  # noqa: B027 (a disk needs no notice)
        """Give notice of reads, so that they can be fetched together."""

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        """Lend a file for a parser. Parsers take a failed read for a damaged header, so it is raised again after."""
        raw = _Stream(self)
        try:
            yield io.BufferedReader(raw, HEADER_BYTES)
        finally:
            if raw.failure:
                raise raw.failure


@contextmanager
def open_bytes(path: Location) -> Iterator[ByteFile]:
    if isinstance(path, Path):
        with closing(patiently(lambda: _DiskFile(path))) as file:
            yield file
    elif (facts := remote.facts(path.url)).is_folder:
        raise Unreachable(f"{path} is a folder or a web page, such as a login form. Give the file's own address.")
    elif facts.ranges:
        yield RemoteFile(path.url, facts.size or 0)
    else:
        with scratch_copy([path], path) as copy, open_bytes(copy) as copied:
            yield copied


class _DiskFile(ByteFile):
    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("rb", buffering=0)
        self.size = os.fstat(self._file.fileno()).st_size

    def read(self, offset: int, size: int) -> bytes:
        size = max(0, min(size, self.size - offset))  # A damaged header may ask for anything.
        return patiently(lambda: os.pread(self._file.fileno(), size, offset), self._reopen) if size else b""

    def close(self) -> None:
        self._file.close()

    def _reopen(self) -> None:
        with self._path.open("rb") as file:
            os.dup2(file.fileno(), self._file.fileno(), inheritable=False)  # Other threads hold the same number.


class RemoteFile(ByteFile):
    """A request costs far more than its bytes. Spans that touch share one, and the rest are fetched at once."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self.size = url, size
        self._kept: OrderedDict[Span, bytes] = OrderedDict()
        self._kept_bytes, self._lock = 0, threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        if (size := min(size, self.size - offset)) <= 0:
            return b""
        return self._kept.get((offset, size)) or self._fetch([(offset, size)])

    def expect(self, spans: Iterable[Span]) -> None:
        runs: list[list[Span]] = []
        for offset, size in sorted(set(spans)):
            if size and offset + size <= self.size and (offset, size) not in self._kept:
                if not runs or offset - sum(runs[-1][-1]) > GAP_BYTES or offset - runs[-1][0][0] > REQUEST_BYTES:
                    runs.append([])
                runs[-1].append((offset, size))
        for _ in _requests.map(self._fetch, runs):
            pass

    def _fetch(self, run: list[Span]) -> bytes:
        start = run[0][0]
        data = remote.fetch(self._url, start, max(map(sum, run)) - start)
        with self._lock:
            for offset, size in run:
                self._kept_bytes += size * ((offset, size) not in self._kept)
                self._kept[offset, size] = data[offset - start : offset - start + size]
            while self._kept_bytes > KEPT_BYTES:
                self._kept_bytes -= len(self._kept.popitem(last=False)[1])
        return data


class _Stream(io.RawIOBase):
    name = ""  # pydicom asks for it

    def __init__(self, file: ByteFile) -> None:
        self._file, self._position = file, 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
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
