"""The interface of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from wsi_pipeline.runner.workers.worker import Event, Task

AnyTask = TypeVar("AnyTask", bound=Task)


class Engine(ABC):
    @abstractmethod
    def map(self, tasks: Sequence[AnyTask], on_event: Callable[[Event], None]) -> Iterator[tuple[AnyTask, Any]]:
        """Start the tasks in order, and yield each with its result, or a Crash. A task's exception is raised."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers that this engine started, whatever they are doing."""
