"""The record that every job leaves: its command, settings, versions and hardware."""

import os
import platform
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata

from wsi_pipeline.engines.hardware import describe_hardware
from wsi_pipeline.files import Busy, Record, read_record, remove, write_record
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.settings import Settings

PACKAGES = {
    "wsi-pipeline", "torch", "timm", "transformers", "fla-core", "triton", "numpy", "zarr", "openslide-python",
    "openslide-bin", "tiffslide", "tifffile", "simplejpeg", "pillow", "opencv-python-headless", "shapely",
    "distributed",
}  # fmt: skip


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in sorted(PACKAGES):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


@contextmanager
def recorded_job(folder: OutputFolder, kind: str, settings: Settings) -> Iterator[Record]:
    """Record a job, holding its lock while it lives. What the caller adds to the record is saved at the end."""
    folder.prepare()
    began = datetime.now(UTC)
    name = f"{began:%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:6]}"
    record: Record = {
        "job": kind,
        "command": sys.argv,
        "started": began.isoformat(timespec="seconds"),
        "host": platform.node(),
        "pid": os.getpid(),
        "settings": settings.model_dump(mode="json"),
        "versions": versions(),
        "hardware": describe_hardware(),
    }
    with folder.lock("job", name):
        _save(folder, name, record)
        try:
            yield record
            record["outcome"] = "finished"
        except BaseException as error:
            record["outcome"] = f"stopped: {error}" if str(error) else "interrupted"
            raise
        finally:
            record["seconds"] = round((datetime.now(UTC) - began).total_seconds(), 1)
            with suppress(OSError):  # On a full disk, the error that stopped the job matters more.
                _save(folder, name, record)


def running_jobs(folder: OutputFolder) -> list[Record]:
    """Return the jobs that have not ended and still hold their lock."""
    running = []
    for path in sorted(folder.jobs.glob("2*.json")):
        if (record := read_record(path)) and "outcome" not in record:
            try:
                with suppress(OSError), folder.lock("job", path.stem, wait=False):  # The folder may be read-only.
                    pass
            except Busy:
                running.append(record)
    return running


def _save(folder: OutputFolder, name: str, record: Record) -> None:
    with folder.lock("jobs"):
        for leftover in folder.jobs.glob("*.partial"):
            remove(leftover)
        write_record(folder.jobs / f"{name}.json", record)
