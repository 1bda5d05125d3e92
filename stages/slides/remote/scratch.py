"""Local copies of remote slides whose reader needs a real file. A machine's processes share them.

Whoever uses a copy holds a shared lock on its folder, which dies with the process. Only unlocked copies are removed.
"""

import atexit
import fcntl
import hashlib
import io
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.remote import requests as remote
from wsi_pipeline.stages.slides.remote.location import Remote

LIMIT, DEFAULT_GIGABYTES = "WSI_PIPELINE_SCRATCH_GB", 20
PIECE_BYTES, PIECES_AT_ONCE = 8 << 20, 4
REMEDY = f"Point TMPDIR at a larger disk, raise {LIMIT}, or download the slide yourself."


@contextmanager
def scratch_copy(files: Sequence[Remote], named: Remote) -> Iterator[Path]:
    """Lend a copy of the `named` file, with the others beside it or in a folder beside it, as they are there."""
    facts = {file: remote.facts(file.url) for file in {named, *files}}
    key = sorted((file.url, each.size, each.version) for file, each in facts.items())
    folder, size = (
        _own_root() / hashlib.sha256(repr(key).encode()).hexdigest()[:24],
        sum(f.size or 0 for f in facts.values()),
    )
    with ExitStack() as held:
        with _locked(folder.parent, fcntl.LOCK_EX):
            fresh = not folder.exists()
            room = _make_room(size) if fresh else _limit()
            folder.mkdir(exist_ok=True)
            held.enter_context(_locked(folder, fcntl.LOCK_SH))
            (folder / f"{size}.size").touch()
            os.utime(folder)
        with _locked(folder / f"{size}.size", fcntl.LOCK_EX):  # One process copies, and the others wait for it.
            for file, each in facts.items() if not (folder / "whole").exists() else ():
                beside = str(file.parent) == str(named.parent)
                _copy(file, each, folder / "files" / ("" if beside else file.parent.name) / file.name, room)
            (folder / "whole").touch()
        yield folder / "files" / named.name


def clear_scratch() -> None:
    """Remove every copy that no process has open."""
    with suppress(OSError):
        for pause in (0, 0.1, 0.5) if _is_own(root := _root()) else ():  # Readers outlive their job by a moment.
            time.sleep(pause)
            with _locked(root, fcntl.LOCK_EX):
                if all(list(map(_remove_if_unused, root.iterdir()))):
                    return


def _copy(file: Remote, facts: remote.Facts, target: Path, room: float) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with _BoundedFile(target, room) as copy, ThreadPoolExecutor(PIECES_AT_ONCE) as pool:
        if not facts.ranges:
            return remote.download(file.url, copy)
        size = facts.size or 0
        starts = range(0, size, PIECE_BYTES)
        for first in range(0, len(starts), PIECES_AT_ONCE):
            some = starts[first : first + PIECES_AT_ONCE]
            for piece in pool.map(lambda start: remote.fetch(file.url, start, min(PIECE_BYTES, size - start)), some):
                copy.write(piece)
    return None


class _BoundedFile(io.FileIO):
    def __init__(self, path: Path, room: float) -> None:
        super().__init__(path, "w")
        self._room = room

    def write(self, data: Any) -> int:
        remote.heartbeat()
        with suppress(OSError):  # A full scratch disk is not the output folder's, and must not stop the job.
            if self.tell() + len(data) <= self._room and super().write(data) == len(data):
                return len(data)
        raise SlideError(f"there is no room for its copy in {_root()}. {REMEDY}")


def _make_room(size: int) -> float:
    """Remove the copies that were used longest ago until this one fits, and return the bytes that it may take."""
    folders = sorted(_root().iterdir(), key=lambda folder: folder.stat().st_mtime)
    sizes = {folder: sum(int(note.stem) for note in folder.glob("*.size")) for folder in folders}
    for folder in folders:
        tight = sum(sizes.values()) + size > _limit() or size > shutil.disk_usage(_root()).free
        if tight and _remove_if_unused(folder):
            del sizes[folder]
    if size > (room := min(_limit(), shutil.disk_usage(_root()).free)):
        raise SlideError(
            f"it must be copied to be read, which takes {size / 1e9:.3g} GB, and {_root()} has room for "
            f"{room / 1e9:.3g} GB. {REMEDY}"
        )
    return room


def _remove_if_unused(folder: Path) -> bool:
    with suppress(BlockingIOError), _locked(folder, fcntl.LOCK_EX, wait=False):
        (folder / "whole").unlink(missing_ok=True)
        shutil.rmtree(folder)
    return not folder.exists()


@contextmanager
def _locked(path: Path, kind: int, wait: bool = True) -> Iterator[None]:
    handle = os.open(path, os.O_RDONLY)
    try:
        while True:
            try:
                fcntl.flock(handle, kind | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not wait:
                    raise
                time.sleep(0.1)
                remote.heartbeat()
        yield
    finally:
        os.close(handle)


def _limit() -> float:
    return float(os.environ.get(LIMIT) or DEFAULT_GIGABYTES) * 1e9


def _root() -> Path:
    return Path(tempfile.gettempdir(), f"wsi-pipeline-scratch-{os.getuid()}")


def _is_own(root: Path) -> bool:
    return root.lstat().st_uid == os.getuid()


def _own_root() -> Path:
    (root := _root()).mkdir(mode=0o700, exist_ok=True)  # Slides are patients' data.
    if not _is_own(root):
        raise SlideError(f"{root} belongs to another user. Point TMPDIR at a folder of your own.")
    _clear_at_exit()
    return root


@cache
def _clear_at_exit() -> None:
    atexit.register(clear_scratch)
