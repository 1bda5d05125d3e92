"""The layout of the output folder. No stored path points into it, so it can be moved or copied."""

import re
import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from wsi_pipeline.runner.files import FULL_DISK, locked
from wsi_pipeline.runner.records import digest
from wsi_pipeline.stages.common.errors import UsageError


def family(key: str) -> str:
    """Return a key, or a feature set's name, without its edition."""
    return re.sub(r"\.\d+$", "", key)


@dataclass(frozen=True)
class OutputFolder:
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

    def require(self) -> None:
        if not self.locks.is_dir() and not (self.root / "features").is_dir() and not self.runs.is_dir():
            raise UsageError(f"{self.root} holds no results. Give the output folder with --out, or start with `run`.")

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
        return locked(self.locks / digest(*subject), wait)

    def workplace(self, *subject: str) -> Path:
        """Return the temporary folder of whoever holds this lock."""
        return self.locks / f"{digest(*subject)}.partial"

    def editions(self, stage: str, key: str) -> list[Path]:
        """Return the folders of a key's other editions."""
        found = sorted((self.root / stage).glob(f"{family(key)}*"))
        return [path for path in found if family(path.name) == family(key) and path.name != key]

    def feature_set(self, name: str) -> Path:
        return self.root / "features" / name

    def failures(self, plan: str) -> Path:
        return self.root / "failures" / plan

    def checkpoints(self, key: str) -> Path:
        return self.root / "checkpoints" / key

    def run(self, name: str) -> Path:
        return self.runs / checked_name(name, "--name")


def checked_name(name: str, flag: str) -> str:
    """Refuse a name that is not one plain folder."""
    if (
        not name
        or name.startswith(".")
        or name.endswith(".partial")
        or len(name.encode()) > 150
        or {"/", "\\"} & {*name}
    ):
        raise UsageError(f"{flag} {name!r} cannot name a folder. Use a short name with no slash and no leading dot.")
    return name
