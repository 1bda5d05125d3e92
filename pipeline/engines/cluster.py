"""Work on dask.distributed: a local cluster, a running scheduler, or workers that SLURM starts."""

import logging
import os
import queue
import shutil
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import dask.config
import distributed

from wsi_pipeline.engines.engine import AnyTask, Engine
from wsi_pipeline.engines.hardware import usable_cores, usable_memory
from wsi_pipeline.engines.worker import Crash, Event, Task, Worker, run_task
from wsi_pipeline.settings import Settings
from wsi_pipeline.stages.errors import PipelineError, UsageError

POLL_SECONDS, NOTICE_SECONDS = 1.0, 10.0
_one_task_a_process = threading.Lock()


class ClusterEngine(Engine):
    def __init__(self, settings: Settings, local_workers: int | None) -> None:
        self._device, self._sharers = settings.jobs.device, local_workers or 1
        with ExitStack() as stack:
            stack.callback(_restore_environment, dict(os.environ))  # dask's nannies set thread limits in ours
            if settings.jobs.scheduler:
                self._client = stack.enter_context(_join(settings.jobs.scheduler))
            else:
                # Importing torch from a slow disk can silence a worker for minutes. Our own watchdog sees real hangs.
                stack.enter_context(dask.config.set({"distributed.scheduler.worker-ttl": None}))
                cluster = _local_cluster(local_workers) if local_workers else _slurm_cluster(dict(settings.slurm or {}))
                stack.enter_context(cluster)
                self._client = stack.enter_context(distributed.Client(cluster, set_as_default=False))
                if local_workers:
                    stack.callback(self._kill_local_workers, cluster)
            self._stack = stack.pop_all()

    def map(self, tasks: Sequence[AnyTask], on_event: Callable[[Event], None]) -> Iterator[tuple[AnyTask, Any]]:
        topic, waiting = f"wsi-pipeline-{uuid.uuid4().hex}", list(tasks)[::-1]
        self._client.subscribe_topic(topic, lambda stamped: on_event(stamped[1]))
        running: dict[distributed.Future, AnyTask] = {}
        ended: queue.SimpleQueue[distributed.Future] = queue.SimpleQueue()
        notice: float | None = time.monotonic() + NOTICE_SECONDS
        while waiting or running:
            workers = len(self._client.nthreads())
            if not workers and notice and time.monotonic() > notice:
                on_event({"message": "Waiting for workers to join the cluster."})
                notice = None
            # One task a worker keeps the order, and keeps a death from counting against tasks queued behind it.
            while waiting and len(running) < max(workers, 1):
                task = waiting.pop()
                future = self._client.submit(_on_worker, task, topic, self._device, self._sharers, pure=False)
                running[future] = task
                future.add_done_callback(ended.put)
            with suppress(queue.Empty):
                future = ended.get(timeout=POLL_SECONDS)
                yield running.pop(future), _result(future)

    def close(self) -> None:
        self._stack.close()

    @staticmethod
    def _kill_local_workers(cluster: distributed.LocalCluster) -> None:
        """Progress is on disk already, and a polite close would wait for the running slide."""
        for nanny in cluster.workers.values():
            nanny.status = distributed.Status.closing_gracefully
            if nanny.process and nanny.process.process:
                nanny.process.process.kill()


def _result(future: distributed.Future) -> Any:
    try:
        return future.result()
    except distributed.KilledWorker as error:
        return Crash(f"crashed, hung or ran out of memory {error.allowed_failures + 1} times")
    except distributed.CancelledError as error:
        raise PipelineError("The dask scheduler went away. Finished work is kept: run the command again.") from error


def _on_worker(task: Task, topic: str, device: str, sharers: int) -> Any:
    host, key = distributed.get_worker(), distributed.worker.thread_state.key

    def send(event: Event) -> None:
        state = host.state.tasks.get(key)
        if state is None or state.state == "cancelled":
            raise Cancelled
        host.log_event(topic, event)

    index = host.name if isinstance(host.name, int) else 0
    worker = Worker(min(host.state.nthreads, usable_cores()), usable_memory() // sharers, device, index, send)
    with _one_task_a_process:  # A task uses all of the worker's threads itself.
        return run_task(task, worker)


class Cancelled(PipelineError):
    """The job that asked for this task has ended."""


def _join(address: str) -> distributed.Client:
    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"Cannot reach a dask scheduler at {address}: {error}. Check --scheduler, and the TLS settings if any."
        ) from error


def _local_cluster(workers: int) -> distributed.LocalCluster:
    # Other users of a shared node can reach loopback too, so the cluster gets throwaway TLS credentials.
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=max(1, usable_cores() // workers),
        host="127.0.0.1",
        security=True,
        dashboard_address=None,
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )


def _slurm_cluster(options: dict[str, Any]) -> Any:
    from dask_jobqueue import SLURMCluster

    jobs = int(options.pop("jobs", 1))
    scheduler = {"dashboard_address": None, **options.pop("scheduler_options", {})}
    defaults: dict[str, Any] = {"processes": 1, "security": True, "shared_temp_directory": str(Path.cwd())}
    try:
        cluster = SLURMCluster(**defaults | options, scheduler_options=scheduler)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The [slurm] section is not what dask-jobqueue's SLURMCluster takes: {error}") from error
    if refusal := _sbatch_refusal(cluster.job_script()):
        cluster.close()
        raise UsageError(f"Slurm would not take the workers' job: {refusal}. Check the [slurm] section.")
    cluster.adapt(minimum_jobs=jobs, maximum_jobs=jobs)  # Replaces the workers that reach their time limit.
    return cluster


def _sbatch_refusal(script: str) -> str | None:
    """Ask first: dask-jobqueue only logs a refused job, and the run would wait for its workers for ever."""
    if not shutil.which("sbatch"):
        return "there is no sbatch command here"
    trial = subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True)
    return " ".join(trial.stderr.split()) if trial.returncode else None


def _restore_environment(saved: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(saved)
