"""The choice of an engine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from wsi_pipeline.runner.files import Busy
from wsi_pipeline.runner.workers.engine import Engine
from wsi_pipeline.runner.workers.hardware import visible_gpus
from wsi_pipeline.runner.workers.process import ProcessEngine
from wsi_pipeline.runner.workers.worker import Event
from wsi_pipeline.settings.sections import JobSettings
from wsi_pipeline.stages.common.errors import UsageError


class Engines:
    """Starts the job's engine when there first is work for it, so that a cached run starts nothing."""

    def __init__(self, jobs: JobSettings, slurm: dict[str, Any] | None) -> None:
        if sum(choice is not None for choice in (jobs.scheduler, slurm, jobs.workers)) > 1:
            raise UsageError("Give only one of --workers, --scheduler and a [slurm] section.")
        self._jobs, self._slurm = jobs, slurm
        self._engine: Engine | None = None

    def share(self, tasks: Sequence[Any], on_event: Callable[[Event], None]) -> Iterator[tuple[Any, Any]]:
        """Run tasks that take a lock. Those that another job holds go last, and then wait for it."""
        held_elsewhere = []
        for task, result in self.started().map(tasks, on_event) if tasks else ():
            if isinstance(result, Busy):
                held_elsewhere.append(replace(task, wait=True))
            else:
                yield task, result
        if held_elsewhere:
            on_event({"message": f"Waiting for {len(held_elsewhere)} task(s) that another job had begun."})
            yield from self.started().map(held_elsewhere, on_event)

    def started(self) -> Engine:
        if self._engine is None:
            jobs = self._jobs
            if jobs.scheduler or self._slurm is not None:
                workers = None
            else:
                workers = jobs.workers or (visible_gpus() if jobs.device in ("auto", "cuda") else 1)
            if workers is not None and workers <= 1:
                self._engine = ProcessEngine(
                    jobs.device, spreads=not jobs.workers and (not workers or jobs.device == "cpu")
                )
            else:
                from wsi_pipeline.runner.workers.cluster import ClusterEngine

                self._engine = ClusterEngine(jobs, self._slurm, workers)
        return self._engine

    def close(self) -> None:
        if self._engine:
            self._engine.close()
