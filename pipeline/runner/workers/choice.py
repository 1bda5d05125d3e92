"""Choosing the engine that suits a job: child processes for one device, and dask for several."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from wsi_pipeline.runner.files import Busy
from wsi_pipeline.runner.workers.hardware import visible_gpus
from wsi_pipeline.runner.workers.process import ProcessEngine
from wsi_pipeline.runner.workers.worker import Engine, Event
from wsi_pipeline.settings.sections import JobSettings
from wsi_pipeline.stages.common.errors import UsageError


class Engines:
    """Starts the job's engine when there first is work for it, so that a cached run starts nothing."""

    def __init__(self, jobs: JobSettings, slurm: dict[str, Any] | None) -> None:
        if sum(choice is not None for choice in (jobs.scheduler, slurm, jobs.workers)) > 1:
            raise UsageError("Give only one of --workers, --scheduler and a [slurm] section.")
        self._jobs = jobs
        self._slurm = slurm
        self._engine: Engine | None = None

    def share(self, tasks: Sequence[Any], on_event: Callable[[Event], None]) -> Iterator[tuple[Any, Any]]:
        """Run tasks that take a lock. Those that another job holds go last, and then wait for it."""
        if not tasks:
            return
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
        if self._engine is None:
            self._engine = self._start()
        return self._engine

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def _start(self) -> Engine:
        jobs = self._jobs
        local_workers = None
        if not jobs.scheduler and self._slurm is None:
            gpus = visible_gpus() if jobs.device in ("auto", "cuda") and not jobs.workers else 0
            local_workers = jobs.workers or max(gpus, 1)
            if local_workers == 1:
                on_the_cpu = jobs.device == "cpu" or (jobs.device in ("auto", "cuda") and not gpus)
                return ProcessEngine(jobs.device, spreads=on_the_cpu and not jobs.workers)

        from wsi_pipeline.runner.workers.cluster import ClusterEngine

        return ClusterEngine(jobs, self._slurm, local_workers)
