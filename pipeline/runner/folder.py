"""The layout of the output folder. No stored path points into it, so it can be moved or copied."""

import errno
import tempfile
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from wsi_pipeline.runner.files import FULL_DISK, PARTIAL, locked, write_atomic
from wsi_pipeline.runner.records import record_text, refuse_newer_format
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.upgrade import FORMAT, upgrade_notes

LONGEST_NAME = 150  # bytes, which leaves room for the suffix of a run that is set aside
FORMAT_FILE = ".format"
CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, *FULL_DISK)


@dataclass(frozen=True)
class OutputFolder:
    """The paths inside an output folder, and its locks."""

    root: Path

    def prepare(self) -> None:
        """Create the folder, and prove that it can be written before any work is spent."""
        try:
            self.locks.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.locks).close()
        except OSError as error:
            if error.errno in FULL_DISK:
                raise
            raise UsageError(f"Cannot write to {self.root}: {error.strerror}. Choose another --out.") from error

    def require(self, to_forget: bool = False) -> None:
        """Open a folder that must hold results already. Only `forget` can open one in which it was stopped."""
        if not to_forget:
            self.refuse_half_forgotten()
        if not self._holds_results():
            raise UsageError(f"{self.root} holds no results. Give the output folder with --out, or start with `run`.")
        self._try_upgrade()

    def refuse_half_forgotten(self) -> None:
        if self.forgetting.exists():
            raise UsageError(f"A `forget` in {self.root} has not finished. `wsi-pipeline forget --yes` finishes it.")

    @property
    def forgetting(self) -> Path:
        """The file that holds the plan of a `forget` until that has finished."""
        return self.root / "forgetting.json"

    @property
    def notes(self) -> Path:
        """The folder that holds the records which may change, such as those of the feature sets.

        It is the root itself, unless that is of an older format and cannot be written. A temporary folder then holds
        the upgraded notes.
        """
        if not self._holds_results() or self._try_upgrade():
            return self.root
        return Path(_temporary_notes(self.root.absolute()).name)

    def upgrade(self) -> None:
        """Give an older folder today's notes, once. No file is replaced, so this can be killed and done again."""
        if self._is_upgraded():
            return
        with self.lock("upgrade"):
            if not self._is_upgraded():
                _write_upgraded_notes(self.root, self.root)
                write_atomic(self.root / FORMAT_FILE, f"{FORMAT}\n")

    def _try_upgrade(self) -> bool:
        try:
            self.upgrade()
        except OSError as error:
            if error.errno not in CANNOT_WRITE:
                raise
            return False
        return True

    def _is_upgraded(self) -> bool:
        version = 0
        with suppress(FileNotFoundError, ValueError):
            version = int((self.root / FORMAT_FILE).read_bytes())
        refuse_newer_format(version, self.root / FORMAT_FILE)
        return version == FORMAT

    def _holds_results(self) -> bool:
        return any(path.is_dir() for path in (self.locks, self.root / "features", self.runs))

    @property
    def locks(self) -> Path:
        return self.root / ".locks"

    @property
    def jobs(self) -> Path:
        return self.root / "jobs"

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    def lock(self, *subject: str, wait: bool = True) -> AbstractContextManager[None]:
        """Hold the lock that these words name. Without `wait`, raise `Busy` if another job holds it."""
        return locked(self.locks / digest(*subject), wait)

    def workplace(self, *subject: str) -> Path:
        """Return the temporary folder of whoever holds this lock."""
        return self.locks / f"{digest(*subject)}.partial"

    @property
    def linked(self) -> Path:
        """The folder of links to feature sets that lie elsewhere."""
        return self.root / "linked"

    def is_linked(self, name: str) -> bool:
        return (self.linked / name).is_symlink()

    def feature_set(self, name: str) -> Path:
        return self.linked / name if self.is_linked(name) else self.root / "features" / name

    def failures(self, key: str) -> Path:
        return self.root / "failures" / key

    def checkpoints(self, key: str) -> Path:
        return self.root / "checkpoints" / key

    def run(self, name: str) -> Path:
        return self.runs / checked_name(name, "--name")


def _write_upgraded_notes(root: Path, target: Path) -> None:
    for name, fields in upgrade_notes(root).items():
        if not (target / name).exists():
            write_atomic(target / name, record_text(fields))


@cache
def _temporary_notes(root: Path) -> tempfile.TemporaryDirectory[str]:
    """Return a folder with the upgraded notes of `root`, which lasts as long as this process."""
    temporary = tempfile.TemporaryDirectory(prefix="wsi-pipeline-notes-")
    _write_upgraded_notes(root, Path(temporary.name))
    return temporary


def checked_name(name: str, flag: str) -> str:
    """Refuse a name that is not one plain folder."""
    is_reserved = name.startswith(".") or name.endswith(PARTIAL)
    if not name or is_reserved or "/" in name or "\\" in name or len(name.encode()) > LONGEST_NAME:
        raise UsageError(f"{flag} {name!r} cannot name a folder. Use a short name with no slash and no leading dot.")
    return name
