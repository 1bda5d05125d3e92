"""A child process that answers messages, and ends when its parent does."""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

# A child's exit statuses. The first is the one that faulthandler gives.
STALLED = 1
LOST_GPU = 3
STALLED_CAUSE = "stopped responding for longer than jobs.stall_seconds"


class ChildDied(Exception):
    """The message completes a sentence about the process, such as 'crashed with SIGSEGV'."""


class Child:
    """Runs a module, which answers through a `Parent`. It gets `files`, and their numbers as its arguments."""

    def __init__(self, module: str, files: Sequence[int] = ()) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            passed = [theirs.fileno(), *files]
            # A fresh interpreter: a fork would copy CUDA state, and multiprocessing would rerun the user's script.
            command = [sys.executable, "-P", "-m", module, *map(str, passed)]
            self._process = subprocess.Popen(command, pass_fds=passed, stdin=subprocess.DEVNULL)
        self._link = Connection(ours.detach())

    def fileno(self) -> int:
        return self._link.fileno()

    def send(self, message: Any) -> None:
        try:
            self._link.send(message)
        except ConnectionError:
            raise ChildDied(self._cause_of_death()) from None

    def receive(self, patience: float | None = None) -> Any:
        """Return the next message. A child that is silent for `patience` seconds is killed."""
        try:
            if self._link.poll(patience):
                return self._link.recv()
        except (EOFError, ConnectionError):
            raise ChildDied(self._cause_of_death()) from None
        self.kill()
        raise ChildDied(STALLED_CAUSE)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        known = {
            STALLED: STALLED_CAUSE,
            LOST_GPU: "met a CUDA error",
            -signal.SIGKILL: "was killed, perhaps for lack of memory",
        }
        return known.get(status) or f"crashed with {signal.Signals(-status).name if status < 0 else f'status {status}'}"


class Parent:
    """The child's end of the link. Any thread may send."""

    def __init__(self) -> None:
        # A terminal or a batch system signals the whole group. The parent decides what happens then.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        link, *self.files = map(int, sys.argv[1:])
        self._link = Connection(link)
        self._sending = threading.Lock()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def receive(self) -> Any:
        return self._inbox.get()

    def send(self, message: Any) -> None:
        try:
            with self._sending:
                self._link.send(message)
        except ConnectionError:
            os._exit(0)

    def _listen(self) -> None:
        try:
            while True:
                self._inbox.put(self._link.recv())
        except (EOFError, ConnectionError):
            os._exit(0)  # The parent is gone. An orphan would keep its locks and its GPU.
        finally:
            traceback.print_exc()
            os._exit(2)


def with_traceback(error: Exception) -> Exception:
    """Keep the traceback of the error being handled, which pickling would drop."""
    error.add_note(f"In a child process:\n{traceback.format_exc()}")
    return error
