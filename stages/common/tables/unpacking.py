"""A table's bytes, out of whatever compresses them."""

import bz2
import gzip
import lzma
import zipfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables.rows import MOST_MEGABYTES, check_size

_STREAMS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMPRESSED = (*_STREAMS, ".zip")


def unpack(path: Path) -> tuple[bytes, str]:
    """Return the content, and the suffix that names its format. No more than the limit is ever expanded."""
    name = PurePosixPath(path.name.lower())
    with path.open("rb") as file:
        stream: Any = file
        if name.suffix == ".zip":
            archive = zipfile.ZipFile(file)
            member = _only_member(path, archive)
            stream = archive.open(member)
            name = PurePosixPath(member.lower())
        elif name.suffix in _STREAMS:
            stream = _STREAMS[name.suffix](file)
            name = name.with_suffix("")
        content = b"".join(islice(iter(lambda: stream.read(10**6), b""), MOST_MEGABYTES + 1))
    check_size(path, size=len(content))
    return content, name.suffix


def _only_member(path: Path, archive: zipfile.ZipFile) -> str:
    # macOS adds a hidden twin of every file.
    names = [name for name in archive.namelist() if not name.endswith("/") and PurePosixPath(name).name[:1] != "."]
    if len(names) != 1:
        raise UsageError(f"{path} holds {listing(names) or 'nothing'}. Unpack it, and give the one table.")
    return names[0]
