"""Tasks, workers and engines.

A task is a picklable function, such as encoding one slide. A worker is the process that runs it, with a share of the
machine. An engine starts workers and hands out the tasks: `process.py` has the one for a single device, and
`cluster.py` the one for several devices or nodes.
"""

import ctypes
import faulthandler
import logging
import os
import platform
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from wsi_pipeline.runner.files import Busy
from wsi_pipeline.runner.workers.hardware import choose_device
from wsi_pipeline.stages.common.gpu_errors import spoils_the_process
from wsi_pipeline.stages.common.processes import LOST_GPU
from wsi_pipeline.stages.common.user_code import blaming_user_code

if TYPE_CHECKING:
    from wsi_pipeline.stages.slides.reading.readers import ReaderPool

PROGRESS_SECONDS = 0.25
TILES_WORTH_THREADS = 256

Event = dict[str, Any]
"""What a task sends to the job: a `message`, a `warning`, or the fields of `Worker.progress`."""
Held = TypeVar("Held")

# mallopt's options, from glibc's malloc.h
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3

_held: dict[Hashable, Any] = {}
_loading = threading.Lock()
_starting_readers = threading.Lock()


@dataclass
class Worker:
    """A process's share of the machine. `index` spreads a node's workers over its GPUs."""

    cores: int
    memory: int
    requested_device: str
    index: int
    send: Callable[[Event], None]
    _reported_at: float = -PROGRESS_SECONDS

    @property
    def device(self) -> str:
        return choose_device(self.requested_device, self.index)

    def keep(self, key: Hashable, load: Callable[[], Held]) -> Held:
        """Return what the last task loaded under this key. Loading anything else frees it first."""
        with _loading:
            if key not in _held:
                _held.clear()
                _held[key] = load()
            return _held[key]

    def readers(self, stall_seconds: float) -> "ReaderPool":
        """Return the processes that read slides, which all of this worker's tasks share."""
        with _starting_readers:
            return _reader_pool(self.cores, stall_seconds)

    def progress(self, task: str, done: int, total: int, note: str) -> None:
        """Tell the job how far a task is, and the watchdog that it is alive."""
        watchdog.alive()
        now = time.monotonic()
        if now - self._reported_at >= PROGRESS_SECONDS:
            self._reported_at = now
            self.send({"task": task, "done": done, "total": total, "note": note})


class Watchdog:
    """Ends this process when none of the tasks under watch gets on. Nothing less stops a hang inside a C library."""

    def __init__(self) -> None:
        self._limits: list[float] = []
        self._lock = threading.Lock()

    def alive(self) -> None:
        with self._lock:
            if self._limits:
                faulthandler.dump_traceback_later(max(self._limits), exit=True, file=_nowhere())
            else:
                faulthandler.cancel_dump_traceback_later()

    @contextmanager
    def watching(self, seconds: float) -> Iterator[None]:
        with self._lock:
            self._limits.append(seconds)
        self.alive()
        try:
            yield
        finally:
            with self._lock:
                self._limits.remove(seconds)
            self.alive()


watchdog = Watchdog()


class Task(Protocol):
    """A small picklable description of work: paths and settings, never pixels or features."""

    def __call__(self, worker: Worker) -> Any: ...


AnyTask = TypeVar("AnyTask", bound=Task)


class Engine(ABC):
    """Runs tasks on workers."""

    @abstractmethod
    def map(self, tasks: Sequence[AnyTask], on_event: Callable[[Event], None]) -> Iterator[tuple[AnyTask, Any]]:
        """Start the tasks in order, and yield each with its result, or a Crash. A task's exception is raised."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers that this engine started, whatever they are doing."""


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


class _ForwardWarnings(logging.Handler):
    """Sends the warnings that this thread logs to the job."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(logging.WARNING)
        self.worker = worker
        self.thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread:
            self.worker.send({"warning": record.getMessage()})


def run_task(task: Task, worker: Worker) -> Any:
    """Run a task, passing the stages' warnings on to the job that asked for it."""
    _keep_freed_memory()
    logger = logging.getLogger("wsi_pipeline")
    handler = _ForwardWarnings(worker)
    logger.addHandler(handler)
    try:
        with blaming_user_code():
            return task(worker)
    except Busy as busy:
        return busy
    except RuntimeError as error:
        if spoils_the_process(error):
            worker.send({"warning": f"A worker is replaced after this: {str(error).splitlines()[0]}"})
            os._exit(LOST_GPU)
        raise
    finally:
        logger.removeHandler(handler)


def use_threads(tiles: int, cores: int) -> None:
    """Set torch's threads for bags of this size. On a small bag, threads mostly wait for each other."""
    import torch

    torch.set_num_threads(cores if tiles >= TILES_WORTH_THREADS else 1)


@lru_cache(maxsize=1)
def _reader_pool(cores: int, stall_seconds: float) -> "ReaderPool":
    from wsi_pipeline.stages.slides.reading.readers import ReaderPool

    return ReaderPool(cores + 1, stall_seconds)  # The spare one segments the next slide.


@cache
def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)


@cache
def _keep_freed_memory() -> None:
    """Stop glibc handing each layer's activations back to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
        libc.mallopt(M_TOP_PAD, 64 << 20)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
