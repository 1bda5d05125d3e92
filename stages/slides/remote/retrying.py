"""Retrying reads after the transient errors of a network disk or a connection, which say nothing about the file."""

import errno
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from wsi_pipeline.stages.common.errors import SlideError

PAUSES = (0.1, 1, 3, 10, 30)  # seconds
TRANSIENT_ERRORS = {
    errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN, errno.ECONNRESET, errno.ECONNABORTED,
    errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ESHUTDOWN,
}  # fmt: skip

Read = TypeVar("Read")


class Unreachable(SlideError):
    """A slide's bytes cannot be had. That is never taken for damage, or for glass."""


class Outage(Unreachable):
    """A transient error outlasted every retry."""


def is_transient(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in TRANSIENT_ERRORS


def with_retries(
    read: Callable[[], Read], reopen: Callable[[], None] | None = None, source: str = "its disk", retry: bool = True
) -> Read:
    """Return what `read` returns, calling it again after each transient error.

    Args:
        read: the call that may fail.
        reopen: called before each retry, since a stale file handle stays stale.
        source: what is being read from, for the message.
        retry: False gives up after the first error.
    """
    for pause in (0, *PAUSES) if retry else (0,):
        try:
            if pause:
                time.sleep(pause)
                if reopen:
                    reopen()
            return read()
        except OSError as error:
            if not is_transient(error):
                raise
            cause = error
    message = f"{source} kept failing for {sum(PAUSES):.0f} s ({cause.strerror}). Check it, and run again."
    raise Outage(message) from cause


def read_through(paths: Iterable[Path]) -> None:
    """Read files to their end, to raise any error of their disk. Libraries report those just as they do bad data."""
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.read(8 << 20):
                pass
