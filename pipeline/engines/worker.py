"""What a task sees of the worker that runs it, whichever engine that is."""

import ctypes
import faulthandler
import logging
import os
import platform
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol, TypeVar

from wsi_pipeline.engines.hardware import choose_device

Event = dict[str, Any]
Held = TypeVar("Held")

_held: dict[Hashable, Any] = {}


@dataclass
class Worker:
    """A process's share of the machine. `index` spreads a node's workers over its GPUs."""

    cores: int
    memory: int
    requested_device: str
    index: int
    send: Callable[[Event], None]
    _stall_seconds: float | None = None
    _last: dict[str, float] = field(default_factory=dict)

    @property
    def device(self) -> str:
        return choose_device(self.requested_device, self.index)

    def keep(self, key: Hashable, load: Callable[[], Held]) -> Held:
        """Return what the last task loaded under this key. Loading anything else frees it first."""
        if key not in _held:
            _held.clear()
            _held[key] = load()
        return _held[key]

    def progress(self, task: str, done: int, total: int, note: str) -> None:
        self.alive()
        if self._due("progress", 0.25):
            self.send({"task": task, "done": done, "total": total, "note": note})

    def alive(self) -> None:
        """Put the watchdog's deadline back."""
        if self._stall_seconds and self._due("watchdog", self._stall_seconds / 20):
            faulthandler.dump_traceback_later(self._stall_seconds, exit=True, file=_nowhere())

    @contextmanager
    def watchdog(self, seconds: float) -> Iterator[None]:
        """End this process if `alive` is not called for so long. Nothing less stops a hang inside a C library."""
        self._stall_seconds = seconds
        self._last.pop("watchdog", None)
        self.alive()
        try:
            yield
        finally:
            self._stall_seconds = None
            faulthandler.cancel_dump_traceback_later()

    def _due(self, what: str, interval: float) -> bool:
        now = time.monotonic()
        if due := now - self._last.get(what, -interval) >= interval:
            self._last[what] = now
        return due


class Task(Protocol):
    """A small picklable description of work: paths and settings, never pixels or features."""

    def __call__(self, worker: Worker) -> Any: ...


def tasks_at_once(task: Task, cores: int) -> int:
    """Return how many tasks of this kind a worker holds, each on a thread.

    Tasks that say `overlaps` share the worker's readers and device: one slide is segmented and another stored while
    a third is encoded. Any other task takes all of the worker for itself.
    """
    return max(3, cores // 3) if getattr(task, "overlaps", False) else 1


@dataclass(frozen=True)
class Crash:
    """The result of a task whose worker died every time it was tried."""

    cause: str


class _Forward(logging.Handler):
    def __init__(self, worker: Worker) -> None:
        super().__init__(logging.WARNING)
        self.worker = worker

    def emit(self, record: logging.LogRecord) -> None:
        self.worker.send({"warning": record.getMessage()})


def run_task(task: Task, worker: Worker) -> Any:
    """Run a task, passing the stages' warnings on to the job that asked for it."""
    _keep_freed_memory()
    logger, handler = logging.getLogger("wsi_pipeline"), _Forward(worker)
    logger.addHandler(handler)
    try:
        return task(worker)
    finally:
        logger.removeHandler(handler)


@cache
def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)


@cache
def _keep_freed_memory() -> None:
    """Stop glibc handing each layer's activations back to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, value in ((trim_threshold, 256 << 20), (top_pad, 64 << 20), (mmap_threshold, 32 << 20)):
            ctypes.CDLL(None).mallopt(option, value)
