"""Waiting out the errors that a network disk or a connection gives now and then. They say nothing about the file."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from wsi_pipeline.stages.errors import SlideError

PAUSES = (0.1, 1, 3, 10, 30)  # seconds
PASSING = {
    errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN, errno.ECONNRESET, errno.ECONNABORTED,
    errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ESHUTDOWN,
}  # fmt: skip

Read = TypeVar("Read")


def is_passing(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in PASSING


def patiently(read: Callable[[], Read], reopen: Callable[[], None] = lambda: None, failing: str = "its disk") -> Read:
    """Call `read` until the disk answers. `reopen` comes before each retry, since a stale handle stays stale."""
    for pause in (0, *PAUSES):
        try:
            if pause:
                time.sleep(pause)
                reopen()
            return read()
        except OSError as error:
            if not is_passing(error):
                raise
            cause = error
    raise SlideError(
        f"{failing} kept failing for {sum(PAUSES):.0f} s ({cause.strerror}). Check it, and run again."
    ) from cause
