"""Temporary copies of remote slides, for readers that need a real file.

Slides are patients' data, so a copy lies in a private folder that is removed however its process ends.
"""

import io
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.remote import requests
from wsi_pipeline.stages.slides.remote.location import Remote

PIECE_BYTES = 8 << 20
PIECES_AT_ONCE = 4
REMEDY = "Point TMPDIR at a larger disk, or download the slide yourself."
REMOVE_AT_END_OF_INPUT = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"'


class ScratchFolder:
    """A temporary folder that goes when it is closed, or when this process dies.

    A killed process cannot tidy up, so a shell waits on a pipe from it, and removes the folder when the pipe closes.
    """

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="wsi-pipeline-slide-"))
        self._remover = subprocess.Popen(
            ["/bin/sh", "-c", REMOVE_AT_END_OF_INPUT, "sh", self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def close(self) -> None:
        self._remover.communicate(b"\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def copy_slide(slide: Remote, other_files: Sequence[Remote], folder: Path) -> Path:
    """Copy a slide's files into a folder, laid out as they are on the server, and return the path of `slide` there."""
    versions = {file: requests.object_info(file.url) for file in {slide, *other_files}}
    needed = sum(version.size or 0 for version in versions.values())
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise SlideError(
            f"it must be copied to be read, which takes {needed / 1e9:.3g} GB, and {folder.parent} has room for "
            f"{free / 1e9:.3g} GB. {REMEDY}"
        )
    for file, version in versions.items():
        is_beside = str(file.parent) == str(slide.parent)
        target = folder / file.name if is_beside else folder / file.parent.name / file.name
        target.parent.mkdir(exist_ok=True)
        with _Copy(target, "w") as copy:
            if version.takes_ranges:
                _copy_in_pieces(file, version, copy)
            else:
                requests.download(file.url, copy)
    return folder / slide.name


def _copy_in_pieces(file: Remote, version: requests.ObjectInfo, copy: io.FileIO) -> None:
    size = version.size or 0
    starts = range(0, size, PIECE_BYTES)

    def fetch(start: int) -> bytes:
        return requests.fetch_range(file.url, version, start, min(PIECE_BYTES, size - start))

    with ThreadPoolExecutor(PIECES_AT_ONCE) as pool:
        for first in range(0, len(starts), PIECES_AT_ONCE):
            for piece in pool.map(fetch, starts[first : first + PIECES_AT_ONCE]):
                copy.write(piece)


class _Copy(io.FileIO):
    """A file being downloaded. If its disk fills up, only this slide fails: a full output disk stops the job."""

    def write(self, data: Any) -> int:
        requests.heartbeat()
        with suppress(OSError):
            if super().write(data) == len(data):
                return len(data)
        raise SlideError(f"there is no room for its copy in {tempfile.gettempdir()}. {REMEDY}")
