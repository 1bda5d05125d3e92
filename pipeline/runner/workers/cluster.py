"""Work on dask.distributed: a local cluster, a running scheduler, or workers that SLURM starts."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import dask.config
import distributed
from distributed.utils import silence_logging_cmgr

from wsi_pipeline.runner.workers.dispatch import Dispatch
from wsi_pipeline.runner.workers.hardware import usable_cores
from wsi_pipeline.runner.workers.shares import Member
from wsi_pipeline.runner.workers.slurm import SlurmJobs, job_script, slurm_cluster
from wsi_pipeline.runner.workers.worker import AnyTask, Engine, Event
from wsi_pipeline.settings.sections import JobSettings
from wsi_pipeline.stages.common.errors import UsageError

NOTICE_SECONDS = 15.0  # with no worker, before the job says why it waits
REMINDER_SECONDS = 300.0
# Starting on a slow disk can silence a worker for minutes, and dask would give it up. Our watchdog sees real hangs.
PATIENCE = {"distributed.scheduler.worker-ttl": None, "distributed.deploy.lost-worker-timeout": "365d"}


class ClusterEngine(Engine):
    """Joins `jobs.scheduler`, or starts `local_workers`, or else submits the workers that `slurm` describes."""

    def __init__(self, jobs: JobSettings, slurm: dict[str, Any] | None, local_workers: int | None) -> None:
        self._device = jobs.device
        self._expected = local_workers or 1  # workers in all
        self._together = local_workers or 1  # workers that start on one host at one time
        self._members: dict[str, Member] = {}
        self._slurm: SlurmJobs | None = None
        with ExitStack() as stack:
            stack.callback(_restore_environment, dict(os.environ))  # dask's nannies set thread limits in ours
            if jobs.scheduler:
                self._client = stack.enter_context(_join(jobs.scheduler))
            else:
                stack.enter_context(dask.config.set(PATIENCE))
                if local_workers:
                    cluster = stack.enter_context(_local_cluster(local_workers))
                else:
                    cluster = self._start_slurm(dict(slurm or {}), stack)
                self._client = stack.enter_context(distributed.Client(cluster, set_as_default=False))
                if local_workers:
                    stack.callback(self._kill_local_workers, cluster)
            self._stack = stack.pop_all()

    def map(self, tasks: Sequence[AnyTask], on_event: Callable[[Event], None]) -> Iterator[tuple[AnyTask, Any]]:
        notice = time.monotonic() + NOTICE_SECONDS
        with closing(Dispatch(self._client, self._members, tasks, on_event)) as dispatch:
            while dispatch.placement.unfinished:
                yield from dispatch.update_members()
                dispatch.start_tasks(self._device, self._expected, self._together)
                if self._slurm:
                    for warning in self._slurm.tend([member.name for member in self._members.values()]):
                        on_event({"warning": warning})
                if dispatch.open_workers:
                    notice = time.monotonic() + NOTICE_SECONDS
                elif time.monotonic() >= notice:
                    on_event({"message": self._why_waiting()})
                    notice = time.monotonic() + REMINDER_SECONDS
                yield from dispatch.results()

    def close(self) -> None:
        with silence_logging_cmgr(logging.CRITICAL):  # A client that has lost its scheduler logs a traceback.
            self._stack.close()

    def _start_slurm(self, options: dict[str, Any], stack: ExitStack) -> Any:
        jobs = options.pop("jobs", 1)
        if not isinstance(jobs, int) or jobs < 1:
            raise UsageError(f"[slurm] has jobs = {jobs!r}. Give the number of Slurm jobs to keep alive, 1 or more.")
        cluster = stack.enter_context(slurm_cluster(options))
        self._together = options.get("processes", 1)
        self._expected = jobs * self._together
        self._slurm = stack.enter_context(closing(SlurmJobs(job_script(cluster), jobs, options.get("log_directory"))))
        return cluster

    def _why_waiting(self) -> str:
        if self._members:
            return "Waiting: dask has paused every worker. Start them with --memory-limit 0."
        if self._slurm:
            return f"Waiting for workers to join the cluster: {self._slurm.summary()}."
        return "Waiting for workers to join the cluster: the scheduler has none."

    @staticmethod
    def _kill_local_workers(cluster: distributed.LocalCluster) -> None:
        """Progress is on disk already, and a polite close would wait for the running slide."""
        for nanny in cluster.workers.values():
            nanny.status = distributed.Status.closing_gracefully
            if nanny.process and nanny.process.process:
                nanny.process.process.kill()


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


def _restore_environment(saved: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(saved)
