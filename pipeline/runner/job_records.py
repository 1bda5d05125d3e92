"""What jobs note about themselves."""

import platform
from contextlib import suppress
from importlib import metadata

from wsi_pipeline.runner.records import Json, Record

PACKAGES = {
    "wsi-pipeline", "torch", "timm", "transformers", "fla-core", "triton", "numpy", "zarr", "openslide-python",
    "openslide-bin", "imagecodecs", "tifffile", "simplejpeg", "pillow", "opencv-python-headless", "shapely",
    "distributed", "pydicom", "pylibCZIrw", "fsspec",
}  # fmt: skip


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in sorted(PACKAGES):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


class JobRecord(Record):
    """`outcome` is None until the job ends, and stays so if it is killed."""

    job: str
    command: list[str]
    started: str
    host: str
    pid: int
    settings: Json
    versions: dict[str, str]
    hardware: Json
    slides: dict[str, int | float] = {}
    outcome: str | None = None
    seconds: float | None = None


class Failure(Record):
    """An unreadable file has no source."""

    source: str
    message: str
    traceback: str | None = None


class Pace(Record):
    encoded: int
    seconds: float
