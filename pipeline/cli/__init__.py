"""The command line: its entry point, its signals and its exit status."""

import atexit
import errno
import gc
import logging
import os
import signal
import sys
import threading
import traceback
from types import FrameType

from wsi_pipeline.cli.commands import app
from wsi_pipeline.runner.console import say
from wsi_pipeline.runner.files import FULL_DISK
from wsi_pipeline.stages.common.errors import DiskError, PipelineError, UsageError

DISK_FAULTS = (*FULL_DISK, errno.EIO, errno.EROFS, errno.ESTALE)


class Stopped(BaseException):
    """A signal asked the job to end. Like KeyboardInterrupt, no handler of ordinary errors may swallow it."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


def _stop(number: int, _: FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)  # A second signal ends the process at once.
    raise Stopped(number)


def _stop_again(unraisable: "sys.UnraisableHookArgs") -> None:
    """Send a signal again if it arrived inside a finalizer, where Python discards every exception."""
    if not isinstance(unraisable.exc_value, Stopped):
        sys.__unraisablehook__(unraisable)
        return
    signal.signal(unraisable.exc_value.number, _stop)
    threading.Timer(0.01, os.kill, (os.getpid(), unraisable.exc_value.number)).start()


def _stopped_behind(error: BaseException | None) -> Stopped | None:
    """Return the signal that an error followed from. Tidying up after work that was cut short can itself fail."""
    while error is not None and not isinstance(error, Stopped):
        error = error.__context__
    return error


def _exit_status(error: BaseException) -> int:
    if isinstance(error, DiskError) or (isinstance(error, OSError) and error.errno in DISK_FAULTS):
        return 3
    return 2 if isinstance(error, UsageError) else 1


def main() -> None:
    """Run the command that the arguments name. An error becomes one message and an exit status."""
    logging.disable(logging.INFO)  # dask notes closed connections, with tracebacks, after its own silencing has ended.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    sys.unraisablehook = _stop_again
    atexit.register(gc.freeze)  # Python would otherwise spend half a second collecting the libraries as it ends.
    try:
        app(prog_name="wsi-pipeline")
    except (Stopped, Exception) as error:
        stopped = _stopped_behind(error)
        if stopped:
            say(f"Stopped by {stopped}. Progress is saved: the same command goes on from here.", "red")
            sys.exit(128 + stopped.number)
        verbose = "--verbose" in sys.argv
        if verbose:
            say(traceback.format_exc())
        if isinstance(error, PipelineError | OSError):
            say(f"Error: {error}", "red")
        else:
            hint = "" if verbose else " --verbose shows where."
            say(f"Error: unexpected {error!r}.{hint}", "red")
        sys.exit(_exit_status(error))
