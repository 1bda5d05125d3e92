"""The interface of an engine, and the choice between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

from wsi_pipeline.engines.hardware import visible_gpus
from wsi_pipeline.engines.worker import Event, Task
from wsi_pipeline.files import Busy
from wsi_pipeline.settings import Settings
from wsi_pipeline.stages.errors import UsageError

AnyTask = TypeVar("AnyTask", bound=Task)


class Engine(ABC):
    @abstractmethod
    def map(self, tasks: Sequence[AnyTask], on_event: Callable[[Event], None]) -> Iterator[tuple[AnyTask, Any]]:
        """Start the tasks in order, and yield each with its result, or a Crash. A task's exception is raised."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers that this engine started, whatever they are doing."""


class Engines:
    """Starts the job's engine when there first is work for it, so that a cached run starts nothing."""

    def __init__(self, settings: Settings) -> None:
        chosen = [settings.jobs.scheduler, settings.slurm, settings.jobs.workers]
        if sum(choice is not None for choice in chosen) > 1:
            raise UsageError("Give only one of --workers, --scheduler and a [slurm] section.")
        self._settings = settings
        self._engine: Engine | None = None

    def share(self, tasks: Sequence[Any], on_event: Callable[[Event], None]) -> Iterator[tuple[Any, Any]]:
        """Run tasks that take a lock. Those that another job holds go last, and then wait for it."""
        held_elsewhere = []
        for task, result in self.started().map(tasks, on_event):
            if isinstance(result, Busy):
                held_elsewhere.append(replace(task, wait=True))
            else:
                yield task, result
        if held_elsewhere:
            on_event({"message": f"Waiting for {len(held_elsewhere)} task(s) that another job had begun."})
            yield from self.started().map(held_elsewhere, on_event)

    def started(self) -> Engine:
        from wsi_pipeline.engines.process import ProcessEngine

        if self._engine is None:
            jobs = self._settings.jobs
            if jobs.scheduler or self._settings.slurm is not None:
                workers = None
            else:
                workers = jobs.workers or (visible_gpus() if jobs.device in ("auto", "cuda") else 1)
            if workers is not None and workers <= 1:
                self._engine = ProcessEngine(jobs.device)
            else:
                from wsi_pipeline.engines.cluster import ClusterEngine

                self._engine = ClusterEngine(self._settings, workers)
        return self._engine

    def close(self) -> None:
        if self._engine:
            self._engine.close()


def open_engines(settings: Settings) -> closing[Engines]:
    return closing(Engines(settings))
