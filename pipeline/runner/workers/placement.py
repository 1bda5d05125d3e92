"""Which worker gets the next task. Left to itself, dask stacks tasks on busy workers from 20 workers on."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from wsi_pipeline.runner.workers.worker import tasks_at_once

ATTEMPTS = 4


@dataclass(eq=False)
class Ticket:
    """A task, and how many workers have died while they held it."""

    task: Any
    deaths: int = 0

    def at_once(self, cores: int) -> int:
        """Return how many tasks its worker may hold. After a death it runs alone, to show whose fault that was."""
        return 1 if self.deaths else tasks_at_once(self.task, cores)


class Placement:
    """The tasks that wait, and those that each worker holds."""

    def __init__(self, tasks: Iterable[Any], attempts: int = ATTEMPTS) -> None:
        self._waiting = deque(Ticket(task) for task in tasks)
        self._attempts = attempts
        self._held: defaultdict[str, list[Ticket]] = defaultdict(list)

    @property
    def unfinished(self) -> bool:
        return bool(self._waiting) or any(self._held.values())

    def deal(self, cores: Mapping[str, int], expected: int = 0) -> Iterator[tuple[Ticket, str]]:
        """Hand out tasks in order, each to the emptiest worker that has room. `expected` counts those yet to join."""
        while self._waiting:
            ticket = self._waiting[0]
            # The last tasks wait for whichever worker is free first.
            workers = max(len(cores), expected)
            plenty = workers == 1 or len(self._waiting) > workers
            free = [name for name in cores if not self._held[name] or (plenty and self._fits(name, cores[name]))]
            if not free:
                return
            worker = min(free, key=lambda name: len(self._held[name]))
            self._held[worker].append(self._waiting.popleft())
            yield ticket, worker

    def finish(self, ticket: Ticket, worker: str) -> None:
        self._held[worker].remove(ticket)

    def lose(self, worker: str) -> list[Ticket]:
        """Put a dead worker's tasks back at the front, and return those that are out of attempts."""
        held = self._held.pop(worker, [])
        for ticket in held:
            ticket.deaths += 1
        self._waiting.extendleft(ticket for ticket in reversed(held) if ticket.deaths < self._attempts)
        return [ticket for ticket in held if ticket.deaths >= self._attempts]

    def _fits(self, worker: str, cores: int) -> bool:
        together = [*self._held[worker], self._waiting[0]]
        return all(len(together) <= ticket.at_once(cores) for ticket in together)
