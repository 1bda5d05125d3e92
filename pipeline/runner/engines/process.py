"""One worker in a child process, so that one that crashes, hangs or loses its GPU is replaced and the job goes on."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from wsi_pipeline.runner.engines.engine import AnyTask, Engine
from wsi_pipeline.runner.engines.hardware import usable_cores, usable_memory
from wsi_pipeline.runner.engines.placement import Placement, Ticket
from wsi_pipeline.runner.engines.worker import Crash, Event, Task, Worker, run_task, tasks_at_once
from wsi_pipeline.stages.processes import Child, ChildDied, Parent, with_traceback


class ProcessEngine(Engine):
    def __init__(self, device: str) -> None:
        self._device, self._cores = device, usable_cores()
        self._child: Child | None = None

    def map(self, tasks: Sequence[AnyTask], on_event: Callable[[Event], None]) -> Iterator[tuple[AnyTask, Any]]:
        placement, running = Placement(tasks, attempts=2), dict[int, Ticket]()
        try:
            while placement.unfinished:
                self._child = self._child or Child(__name__)
                try:
                    for ticket, _ in placement.deal({"": self._cores}):
                        running[id(ticket)] = ticket
                        self._child.send((id(ticket), ticket.task, self._device, self._cores))
                    kind, number, payload = self._child.receive()
                except ChildDied as death:
                    self._child, running = None, {}
                    yield from ((ticket.task, Crash(str(death))) for ticket in placement.lose(""))
                    continue
                if kind == "event":
                    on_event(payload)
                    continue
                placement.finish(ticket := running.pop(number), "")
                if kind == "error":
                    raise payload
                yield ticket.task, payload
        finally:
            if running:
                self.close()

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None


def _serve() -> None:
    parent, memory = Parent(), usable_memory()

    def run(number: int, task: Task, device: str, cores: int) -> None:
        worker = Worker(cores, memory, device, 0, lambda event: parent.send(("event", number, event)))
        try:
            parent.send(("result", number, run_task(task, worker)))
        except Exception as error:
            parent.send(("error", number, with_traceback(error)))

    while True:
        number, task, device, cores = parent.receive()
        work = partial(run, number, task, device, cores)
        if tasks_at_once(task, cores) > 1:
            threading.Thread(target=work, daemon=True).start()
        else:
            work()


if __name__ == "__main__":
    _serve()
