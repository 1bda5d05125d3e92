"""Workers in child processes, so that one that crashes, hangs or loses its GPU is replaced and the job goes on."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from wsi_pipeline.runner.files import Busy
from wsi_pipeline.runner.workers.hardware import usable_cores, usable_memory
from wsi_pipeline.runner.workers.placement import Placement, Ticket
from wsi_pipeline.runner.workers.worker import AnyTask, Crash, Engine, Event, Task, Worker, run_task, tasks_at_once
from wsi_pipeline.stages.common.processes import Child, ChildDied, Parent, with_traceback

ATTEMPTS = 2
LEAST_MEMORY = 2 << 30  # for each of several workers


class ProcessEngine(Engine):
    """The engine for one device, with one worker. If it `spreads`, `one_core` tasks get a worker a core.

    Tasks that are all `brief`, and so end before a worker would have started, are run in the job's own process.
    """

    def __init__(self, device: str, spreads: bool) -> None:
        self._device = device
        self._spreads = spreads
        self._children: dict[str, Child] = {}

    def map(self, tasks: Sequence[AnyTask], on_event: Callable[[Event], None]) -> Iterator[tuple[AnyTask, Any]]:
        if all(getattr(task, "brief", False) for task in tasks):
            return self._map_here(tasks, on_event)
        return self._map_on_children(tasks, on_event)

    def _map_here(self, tasks: Sequence[AnyTask], on_event: Callable[[Event], None]) -> Iterator[tuple[AnyTask, Any]]:
        worker = Worker(usable_cores(), usable_memory(), self._device, 0, on_event)
        for task in tasks:
            try:
                result = task(worker)
            except Busy as busy:
                result = busy
            yield task, result

    def _map_on_children(
        self, tasks: Sequence[AnyTask], on_event: Callable[[Event], None]
    ) -> Iterator[tuple[AnyTask, Any]]:
        placement = Placement(tasks, attempts=ATTEMPTS)
        tickets: dict[int, Ticket] = {}
        count = self._workers_for(tasks)
        cores = usable_cores() // count
        memory = usable_memory() // count
        try:
            while placement.unfinished:
                for ticket, name in placement.deal({str(number): cores for number in range(count)}):
                    tickets[id(ticket)] = ticket
                    if name not in self._children:
                        self._children[name] = Child(__name__)
                    with suppress(ChildDied):  # Receiving from it tells the same.
                        self._children[name].send((id(ticket), ticket.task, self._device, cores, memory))
                ready = wait([child.fileno() for child in self._children.values()])
                name = next(name for name, child in self._children.items() if child.fileno() in ready)
                try:
                    kind, number, payload = self._children[name].receive()
                except ChildDied as death:
                    del self._children[name]
                    yield from ((ticket.task, Crash(str(death))) for ticket in placement.lose(name))
                    continue
                if kind == "event":
                    on_event(payload)
                    continue
                ticket = tickets.pop(number)
                placement.finish(ticket, name)
                if kind == "error":
                    raise payload
                yield ticket.task, payload
        finally:
            if placement.unfinished or count > 1:
                self.close()

    def close(self) -> None:
        while self._children:
            self._children.popitem()[1].kill()

    def _workers_for(self, tasks: Sequence[Task]) -> int:
        one_core_tasks = sum(getattr(task, "one_core", False) for task in tasks) if self._spreads else 0
        return max(1, min(one_core_tasks, usable_cores(), usable_memory() // LEAST_MEMORY))


def _serve() -> None:
    """Be a worker: run the tasks that the parent sends, and answer with (kind, the task's number, payload)."""
    parent = Parent()

    def run(number: int, task: Task, device: str, cores: int, memory: int) -> None:
        worker = Worker(cores, memory, device, 0, lambda event: parent.send(("event", number, event)))
        try:
            parent.send(("result", number, run_task(task, worker)))
        except Exception as error:
            parent.send(("error", number, with_traceback(error)))

    while True:
        number, task, device, cores, memory = parent.receive()
        work = partial(run, number, task, device, cores, memory)
        if tasks_at_once(task, cores) > 1:
            threading.Thread(target=work, daemon=True).start()
        else:
            work()


if __name__ == "__main__":
    _serve()
