"""A finished result: a record that lists its files with their checksums. Every read is checked against it."""

import io
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from wsi_pipeline.runner.files import read_record, write_record
from wsi_pipeline.runner.records import Sealed
from wsi_pipeline.stages.common.digests import checksum
from wsi_pipeline.stages.common.errors import StorageError

R = TypeVar("R", bound=Sealed)


class Damaged(StorageError):
    """A file is not the one that its record lists."""


@dataclass(frozen=True)
class Place:
    """Where a result lies. Its files' names, and its record's, follow `stem` inside `root`.

    A result that is `alone` there comes and goes with the whole folder.
    """

    root: Path
    record: str
    stem: str = ""
    alone: bool = False

    def file(self, name: str) -> Path:
        return self.root / f"{self.stem}{name}"

    def read_record(self, kind: type[R]) -> R | None:
        return read_record(self.file(self.record), kind)

    def open(self, kind: type[R]) -> "Stored[R] | None":
        """Return what lies here, if its record is whole. Its files are not looked at yet."""
        record = self.read_record(kind)
        return Stored(self, record) if record else None


@dataclass(frozen=True)
class Stored(Generic[R]):
    """A finished result: its place and its record. It is `fresh` if this very call computed it."""

    place: Place
    record: R
    fresh: bool = False

    def read(self, name: str) -> bytes:
        """Return a file's content, or raise `Damaged` if it is not what the record lists."""
        path = self.place.file(name)
        with suppress(FileNotFoundError, NotADirectoryError):
            content = path.read_bytes()
            if self.record.vouches_for(name, content):
                return content
        with suppress(OSError):  # Backdated, so that the next quick check reads every file too.
            os.utime(self.place.file(self.place.record), (0, 0))
        raise Damaged(f"{path} is missing or damaged. Repeat the command that made it, to rebuild it.")

    def array(self, name: str) -> Any:
        """Return the array in one of its .npy files."""
        return np.load(io.BytesIO(self.read(name)))

    def is_sound(self, thorough: bool = False) -> bool:
        """Check sizes, and the content of files that are later than their record: they were copied or changed."""
        prefix = f"{self.place.root}/{self.place.stem}"
        try:
            sealed_at = os.lstat(prefix + self.place.record).st_mtime_ns
            suspects = []
            for name, (size, _) in self.record.files.items():
                found = os.stat(prefix + name)  # noqa: PTH116 (a Path for each chunk of a cohort costs seconds)
                if size not in (None, found.st_size):
                    return False
                if thorough or found.st_mtime_ns > sealed_at:
                    suspects.append(name)
            for name in suspects:
                self.read(name)
        except (FileNotFoundError, NotADirectoryError, Damaged):
            return False
        if suspects and not thorough:
            # The record's new date spares the next check these reads. The folder may be read-only.
            with suppress(OSError):
                os.utime(prefix + self.place.record)
        return True

    def copy_to(self, root: Path, link: bool = False) -> None:
        """Copy the result as it is, and check the copy. A `link` takes no disk, but shares any later damage."""
        copy = Stored(Place(root, self.place.record), self.record)
        for name in (*self.record.files, self.place.record):
            target = root / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # Not every file system has links.
                if link:
                    target.hardlink_to(self.place.file(name))
            with suppress(FileNotFoundError):
                if not target.exists():
                    shutil.copyfile(self.place.file(name), target)
        if not (copy.is_sound(thorough=True) and self._is_its_record(root / self.place.record)):
            raise Damaged(f"{self.place.root} is damaged, or changed while it was read. Run the command again.")

    def _is_its_record(self, path: Path) -> bool:
        return self.record.parse(path.read_bytes(), self.place.file(self.place.record)) == self.record


def seal(root: Path, name: str, record: R) -> R:
    """List a folder's files in its record, and write that last."""
    files = {}
    for path in sorted(root.rglob("*")):
        if path.is_file() and path != root / name:
            content = path.read_bytes()
            files[path.relative_to(root).as_posix()] = (len(content), checksum(content))
    sealed = record.model_copy(update={"files": files})
    write_record(root / name, sealed)
    return sealed
