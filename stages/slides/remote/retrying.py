"""Waiting out the errors that a network disk or a connection gives now and then. They say nothing about the file."""

import errno
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from wsi_pipeline.stages.common.errors import SlideError

PAUSES = (0.1, 1, 3, 10, 30)  # seconds
PASSING = {
    errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN, errno.ECONNRESET, errno.ECONNABORTED,
    errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ESHUTDOWN,
}  # fmt: skip

Read = TypeVar("Read")


class Unreachable(SlideError):
    """A slide's bytes cannot be had. It says nothing about what they are."""


def is_passing(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in PASSING


def patiently(
    read: Callable[[], Read], reopen: Callable[[], None] = lambda: None, failing: str = "its disk", retry: bool = True
) -> Read:
    """Call `read` until the disk answers. `reopen` comes before each retry, since a stale handle stays stale."""
    for pause in (0, *PAUSES) if retry else (0,):
        try:
            if pause:
                time.sleep(pause)
                reopen()
            return read()
        except OSError as error:
            if not is_passing(error):
                raise
            cause = error
    raise Unreachable(
        f"{failing} kept failing for {sum(PAUSES):.0f} s ({cause.strerror}). Check it, and run again."
    ) from cause


def read_through(paths: Iterable[Path]) -> None:
    """Raise what the disk raises for these files. Libraries report a failing disk just as they do bad data."""
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.read(8 << 20):
                pass
