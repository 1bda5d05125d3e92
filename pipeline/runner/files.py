"""Locks, atomic writes and records: how anything enters the output folder."""

import errno
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np

from wsi_pipeline.runner.records import Record
from wsi_pipeline.stages.common.errors import DiskError

PARTIAL = ".partial"
FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Lustre mounted without flock; NFS with no lock daemon; some FUSE and SMB mounts; the kernel's own ENOTSUPP.
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, 524)

AnyRecord = TypeVar("AnyRecord", bound=Record)


def unfinished(path: Path) -> Path:
    """Return the temporary name of a path. It is fixed, so that a rerun reuses what a killed job left."""
    return path.with_name(path.name + PARTIAL)


def write_atomic(path: Path, content: bytes | str) -> None:
    """Give `path` all of the content or none of it. The caller holds the lock that covers it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = unfinished(path)
    try:
        with temporary.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_array(path: Path, array: np.ndarray) -> None:
    content = io.BytesIO()
    np.save(content, array)
    write_atomic(path, content.getvalue())


def write_record(path: Path, record: Record) -> None:
    write_atomic(path, record.text())


def read_record(path: Path, kind: type[AnyRecord]) -> AnyRecord | None:
    """Return a record, or None if it is absent or damaged: either way its work is not done."""
    try:
        return kind.parse(path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class Busy(Exception):
    """Another job holds the lock."""


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock that dies with its process. Without `wait`, raise `Busy` if another job holds it."""
    from filelock import FileLock, Timeout

    lock = FileLock(path, timeout=-1 if wait else 0, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise Busy(path) from None
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
        raise DiskError(
            f"The file system of {path.parent} has no flock locks ({error.strerror}). Choose another --out, or have "
            "it mounted with them: `flock` on Lustre, a running lock service on NFS."
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    """Turn a full disk into an error that stops the job, since every later slide would meet it too."""
    try:
        yield
    except OSError as error:
        if error.errno not in FULL_DISK:
            raise
        raise DiskError(
            f"Cannot write to {folder}: {error.strerror}. The disk or your quota is full. Finished work is intact: "
            "free some space (`wsi-pipeline clean` lists what can go) and run the same command again."
        ) from error
