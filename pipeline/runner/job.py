"""A job: its workers, and the record that it leaves of its command, settings, versions and hardware."""

import os
import platform
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from wsi_pipeline.runner.files import PARTIAL, Busy, disk_errors, read_record, remove, write_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job_records import JobRecord, versions
from wsi_pipeline.runner.records import Record
from wsi_pipeline.runner.step import sweep
from wsi_pipeline.runner.workers.choice import Engines
from wsi_pipeline.runner.workers.hardware import describe_hardware
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.user_code import blaming_user_code
from wsi_pipeline.stages.slides.remote.location import Remote, locate
from wsi_pipeline.stages.slides.remote.redaction import without_secrets
from wsi_pipeline.stages.slides.remote.scratch import clear_scratch


@dataclass(frozen=True)
class Job:
    folder: OutputFolder
    engines: Engines
    record: JobRecord

    def note(self, path: Path, record: Record) -> None:
        """Write a note: a record that is no result, and may change."""
        with self.folder.lock("notes"):
            for leftover in path.parent.glob(f"*{PARTIAL}"):
                remove(leftover)
            write_record(path, record)


@contextmanager
def open_job(settings: Settings, kind: str) -> Iterator[Job]:
    """Hold the job's lock while it lives. What the caller adds to its record is saved at the end."""
    if isinstance(out := locate(settings.out), Remote):
        raise UsageError(f"--out {out}: results are kept on a disk. Give a folder, and copy it to storage afterwards.")
    folder, began = OutputFolder(settings.out.absolute()), datetime.now(UTC)
    path = folder.jobs / f"{began:%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:6]}.json"
    record = JobRecord(
        job=kind,
        command=_without_secrets(sys.argv),
        started=began.isoformat(timespec="seconds"),
        host=platform.node(),
        pid=os.getpid(),
        settings=_without_secrets(settings.model_dump(mode="json")),
        versions=versions(),
        hardware=describe_hardware(),
    )
    job = Job(folder, Engines(settings.jobs, settings.slurm), record)
    with disk_errors(folder.root), blaming_user_code():
        folder.prepare()
        folder.upgrade()
        with folder.lock("job", path.stem), ExitStack() as ending:
            ending.callback(clear_scratch)
            ending.callback(job.engines.close)
            job.note(path, record)
            try:
                yield job
                sweep(folder)
                record.outcome = "finished"
            except BaseException as error:
                record.outcome = without_secrets(f"stopped: {error}") if str(error) else "interrupted"
                raise
            finally:
                record.seconds = round((datetime.now(UTC) - began).total_seconds(), 1)
                with suppress(OSError):  # On a full disk, the error that stopped the job matters more.
                    job.note(path, record)


def running_jobs(folder: OutputFolder) -> list[JobRecord]:
    """Return the jobs that have not ended and still hold their lock."""
    running = []
    for path in sorted(folder.jobs.glob("2*.json")):
        if (record := read_record(path, JobRecord)) and not record.outcome:
            try:
                with suppress(OSError), folder.lock("job", path.stem, wait=False):  # The folder may be read-only.
                    pass
            except Busy:
                running.append(record)
    return running


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return without_secrets(value) if isinstance(value, str) else value
