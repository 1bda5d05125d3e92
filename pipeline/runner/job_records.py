"""The records that jobs keep about themselves: their command, versions, progress and failures."""

import platform
from contextlib import suppress
from importlib import metadata

from wsi_pipeline.runner.records import Fields, Json, Record

PACKAGES = {
    "wsi-pipeline", "torch", "timm", "transformers", "fla-core", "triton", "numpy", "zarr", "openslide-python",
    "openslide-bin", "imagecodecs", "tifffile", "simplejpeg", "pillow", "opencv-python-headless", "shapely",
    "distributed", "pydicom", "pylibCZIrw", "fsspec",
}  # fmt: skip


def versions() -> dict[str, str]:
    """Return the installed versions of Python and of the libraries that can affect a result."""
    found = {"python": platform.python_version()}
    for name in sorted(PACKAGES):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


class JobProgress(Fields):
    """How far a job is with one kind of task. `done` includes the tasks that failed or were cached."""

    total: int
    done: int
    failed: int


class JobRecord(Record):
    """A file in jobs/. `outcome` is None until the job ends, and stays so if it is killed."""

    job: str
    command: list[str]
    started: str
    host: str
    pid: int
    settings: Json
    versions: dict[str, str]
    hardware: Json
    slides: dict[str, int | float] = {}
    progress: dict[str, JobProgress] = {}  # by title, such as "Slides" or "Folds"
    outcome: str | None = None
    seconds: float | None = None


class Failure(Record):
    """Why a slide failed. `source` identifies the slide as it was then, and is empty if it could not be read."""

    source: str
    message: str
    traceback: str | None = None


class Pace(Record):
    """How many tiles the latest job encoded in how long, from which `status` estimates the time left."""

    encoded: int
    seconds: float
