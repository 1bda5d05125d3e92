"""One worker in a child process, so that a reader that crashes or hangs takes down one slide and not the job."""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from wsi_pipeline.engines.engine import AnyTask, Engine
from wsi_pipeline.engines.hardware import usable_cores, usable_memory
from wsi_pipeline.engines.worker import Crash, Event, Task, Worker, run_task

ATTEMPTS = 2
WATCHDOG_STATUS = 1


class ProcessEngine(Engine):
    def __init__(self, device: str, cores: int | None = None) -> None:
        self._arguments = [device, str(cores or usable_cores())]
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._closed = False
        self._starting = threading.Lock()

    def map(self, tasks: Sequence[AnyTask], on_event: Callable[[Event], None]) -> Iterator[tuple[AnyTask, Any]]:
        for task in tasks:
            for _ in range(ATTEMPTS):
                if not (child := self._running()):
                    return
                if not isinstance(result := self._attempt(*child, task, on_event), Crash):
                    break
            yield task, result

    def close(self) -> None:
        with self._starting:
            self._closed = True
            if child := self._child:
                child[0].kill()
                child[0].wait()

    def _running(self) -> tuple[subprocess.Popen[bytes], Connection] | None:
        with self._starting:
            if not self._closed and self._child is None:
                ours, theirs = socket.socketpair()
                # A fresh interpreter: a fork would copy CUDA state, and multiprocessing would rerun the user's script.
                command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *self._arguments]
                with theirs:
                    process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
                self._child = process, Connection(ours.detach())
            return None if self._closed else self._child

    def _attempt(
        self, process: subprocess.Popen[bytes], link: Connection, task: Task, on_event: Callable[[Event], None]
    ) -> Any:
        try:
            link.send(task)
            while (message := link.recv())[0] == "event":
                on_event(message[1])
        except (EOFError, ConnectionError):
            link.close()
            self._child = None
            return Crash(_cause_of_death(process.wait()))
        if message[0] == "error":
            raise message[1]
        return message[1]


def _cause_of_death(status: int) -> str:
    if status == WATCHDOG_STATUS:
        return "stopped responding for longer than jobs.stall_seconds"
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"crashed with {signal.Signals(-status).name if status < 0 else f'status {status}'}"


def _serve(link: Connection, device: str, cores: int) -> None:
    # A terminal or a batch system signals the whole group. The parent decides what happens then.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
    sending = threading.Lock()

    def send(kind: str, payload: Any) -> None:
        with sending:
            link.send((kind, payload))

    def listen() -> None:
        try:
            while True:
                tasks.put(link.recv())
        except (EOFError, ConnectionError):
            os._exit(0)  # The parent is gone. An orphan would keep its locks and its GPU.
        finally:
            traceback.print_exc()
            os._exit(2)

    threading.Thread(target=listen, daemon=True).start()
    worker = Worker(cores, usable_memory(), device, 0, lambda event: send("event", event))
    while True:
        try:
            result = run_task(tasks.get(), worker)
        except Exception as error:
            error.add_note(f"In the worker:\n{traceback.format_exc()}")
            send("error", error)
        else:
            send("result", result)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2], int(sys.argv[3]))
