"""A job: one command's workers, and the record that it leaves of its settings, progress and outcome."""

import operator
import os
import platform
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from wsi_pipeline.runner.console import given_warnings, progress_listener, say
from wsi_pipeline.runner.files import PARTIAL, Busy, disk_errors, read_record, remove, write_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.forgotten import command_to_record
from wsi_pipeline.runner.job_records import JobProgress, JobRecord, versions
from wsi_pipeline.runner.records import Record
from wsi_pipeline.runner.step import sweep
from wsi_pipeline.runner.workers.choice import Engines
from wsi_pipeline.runner.workers.hardware import describe_hardware
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.user_code import blaming_user_code
from wsi_pipeline.stages.slides.remote.location import Remote, locate
from wsi_pipeline.stages.slides.remote.redaction import without_secrets

SECONDS_BETWEEN_SAVES = 1.0
FINISHED = "finished"


class Counts(NamedTuple):
    """How many units of one kind of work, such as slides or folds, a job computed, found cached, or failed at."""

    computed: int = 0
    cached: int = 0
    failed: int = 0

    @classmethod
    def all_of(cls, units: int, fresh: bool) -> "Counts":
        """Count units that were all computed just now, or else all cached."""
        return cls(computed=units) if fresh else cls(cached=units)


@dataclass
class Job:
    """A running command. `id` names its record in jobs/, and its lock."""

    id: str
    folder: OutputFolder
    engines: Engines
    record: JobRecord
    counts: dict[str, Counts] = field(default_factory=dict)
    _saved_at: float = 0.0

    def count(self, title: str, counts: Counts, announce: bool = True) -> None:
        """Add to the job's counts of a kind of work, such as "Folds", and say how it went."""
        kind = title.lower()
        self.counts[kind] = Counts(*map(operator.add, self.counts.get(kind, Counts()), counts))
        if announce:
            failed = f", {counts.failed} failed" if counts.failed else ""
            say(f"{title}: {counts.computed} computed, {counts.cached} cached{failed}.")

    def note(self, path: Path, record: Record) -> None:
        """Write a note: a record that is no result, and may change."""
        with self.folder.lock("notes"):
            for leftover in path.parent.glob(f"*{PARTIAL}"):
                remove(leftover)
            write_record(path, record)

    def save(self) -> None:
        self.note(self.folder.jobs / f"{self.id}.json", self.record)
        self._saved_at = time.monotonic()

    def note_progress(self, title: str, progress: JobProgress) -> None:
        is_first_or_last = title not in self.record.progress or progress.done == progress.total
        self.record.progress[title] = progress
        if is_first_or_last or time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES:
            self.save()


class JobState(NamedTuple):
    """A job as another process sees it. The record's `outcome` says why a stopped job stopped."""

    id: str
    record: JobRecord
    state: Literal["running", "finished", "stopped", "killed"]


@contextmanager
def open_job(settings: Settings, kind: str) -> Iterator[Job]:
    """Hold a job's lock while it lives. What the caller adds to its record is saved at the end.

    Args:
        settings: the call's settings, which name the output folder and the workers.
        kind: the command's name.
    """
    out = locate(settings.out)
    if isinstance(out, Remote):
        raise UsageError(f"--out {out}: results are kept on a disk. Give a folder, and copy it to storage afterwards.")
    folder = OutputFolder(settings.out.absolute())
    began = datetime.now(UTC)
    record = JobRecord(
        job=kind,
        command=command_to_record(folder),
        started=began.isoformat(timespec="seconds"),
        host=platform.node(),
        pid=os.getpid(),
        settings=_without_secrets(settings.model_dump(mode="json")),
        versions=versions(),
        hardware=describe_hardware(),
    )
    job = Job(
        id=f"{began:%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:6]}",
        folder=folder,
        engines=Engines(settings.jobs, settings.slurm),
        record=record,
    )
    with disk_errors(folder.root), blaming_user_code():
        folder.prepare()
        folder.upgrade()
        with folder.lock("job", job.id), ExitStack() as ending:
            ending.callback(job.engines.close)
            ending.callback(progress_listener.reset, progress_listener.set(job.note_progress))
            ending.callback(given_warnings.reset, given_warnings.set(set()))
            job.save()
            try:
                folder.refuse_half_forgotten()  # Now that the job is on record, no `forget` can begin.
                yield job
                sweep(folder)
                record.outcome = FINISHED
            except BaseException as error:
                record.outcome = without_secrets(f"stopped: {error}") if str(error) else "interrupted"
                raise
            finally:
                record.seconds = round((datetime.now(UTC) - began).total_seconds(), 1)
                with suppress(OSError):  # On a full disk, the error that stopped the job matters more.
                    job.save()


def job_states(folder: OutputFolder) -> Iterator[JobState]:
    """Yield the folder's jobs, the latest first."""
    for path in sorted(folder.jobs.glob("2*.json"), reverse=True):
        record = read_record(path, JobRecord)
        if record and not record.outcome:
            if _is_locked(folder, path.stem):
                yield JobState(path.stem, record, "running")
                continue
            record = read_record(path, JobRecord)  # It may have ended just before its lock was tried.
        if not record:
            continue
        if not record.outcome:
            yield JobState(path.stem, record, "killed")
        else:
            yield JobState(path.stem, record, "finished" if record.outcome == FINISHED else "stopped")


def running_jobs(folder: OutputFolder) -> list[JobRecord]:
    """Return the jobs that have not ended and still hold their lock, the earliest first."""
    return [job.record for job in job_states(folder) if job.state == "running"][::-1]


def _is_locked(folder: OutputFolder, job_id: str) -> bool:
    try:
        with suppress(OSError), folder.lock("job", job_id, wait=False):  # The folder may be read-only.
            pass
    except Busy:
        return True
    return False


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value
