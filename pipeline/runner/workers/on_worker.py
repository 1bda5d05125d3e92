"""What runs inside a dask worker: it describes itself to the job, and lets tasks in as they fit together."""

import socket
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import distributed

from wsi_pipeline.runner.workers.hardware import core_limits, gpu_view, memory_limits
from wsi_pipeline.runner.workers.shares import Member, Share
from wsi_pipeline.runner.workers.worker import Event, Task, Worker, run_task
from wsi_pipeline.stages.common.errors import PipelineError


class Cancelled(PipelineError):
    """The job that asked for this task has ended."""


class Replaced(Exception):
    """The task's worker died, and dask ran it again on a successor with the same address."""


class Gate:
    """Lets one party into the process at a time, in order of arrival. A party's tasks run side by side."""

    def __init__(self) -> None:
        self._line: list[tuple[Hashable, object]] = []
        self._moved = threading.Condition()

    @contextmanager
    def enter(self, party: Hashable) -> Iterator[None]:
        place = party, object()
        with self._moved:
            self._line.append(place)
            self._moved.wait_for(lambda: all(ahead == party for ahead, _ in self._line[: self._line.index(place)]))
        try:
            yield
        finally:
            with self._moved:
                self._line.remove(place)
                self._moved.notify_all()


_gate = Gate()
_indices: dict[str, int] = {}  # by worker id. A worker keeps its GPU, whichever job asks.


def introduce(dask_worker: distributed.Worker) -> Member:
    return Member(
        id=dask_worker.id,
        name=str(dask_worker.name),
        host=socket.gethostname(),
        threads=dask_worker.state.nthreads,
        cores=core_limits(),
        memory=memory_limits(),
        gpus=gpu_view(),
        index=_indices.get(dask_worker.id),
    )


def run_on_worker(task: Task, worker_id: str, share: Share, device: str, topic: str, alone: bool) -> Any:
    """Run a task, `alone` or beside others of the same job. Its events go to the job under `topic`."""
    host = distributed.get_worker()
    key = distributed.worker.thread_state.key
    if host.id != worker_id:
        raise Replaced

    def check_wanted() -> None:
        state = host.state.tasks.get(key)
        if state is None or state.state == "cancelled":
            raise Cancelled

    def send(event: Event) -> None:
        check_wanted()
        host.log_event(topic, event)

    distributed.secede()  # The gate decides what runs together, not the number of dask's threads.
    with _gate.enter(key if alone else topic):
        check_wanted()
        index = _indices.setdefault(host.id, share.index)
        return run_task(task, Worker(share.cores, share.memory, device, index, send))
