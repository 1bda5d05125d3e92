"""Keeping a number of Slurm jobs of dask workers alive.

dask-jobqueue writes the script and runs the scheduler. It never asks Slurm what became of a job, so we submit them.
"""

import os
import subprocess
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.config

from wsi_pipeline.stages.common.errors import PipelineError, UsageError
from wsi_pipeline.stages.common.extras import needs_extra

QUEUE_SECONDS = 10.0  # between calls of squeue
JOIN_SECONDS = 900.0  # that a running job may take to bring its worker
STARTS_A_JOB = 3  # false starts in a row, for each wanted job, before we give up
ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED",
    "SPECIAL_EXIT", "TIMEOUT", "GONE",
}  # fmt: skip
# The shell fills these in. A requeued job must not find its name taken by its former self.
WORKER_NAME = "slurm-${SLURM_JOB_ID}-${SLURM_RESTART_COUNT:-0}"


class SlurmRefused(PipelineError):
    """One of Slurm's commands failed."""


@dataclass
class Job:
    """One Slurm job. It is silent while it runs with no worker connected."""

    state: str = "PENDING"
    joined: bool = False
    silent_since: float | None = None


def slurm_cluster(options: dict[str, Any]) -> Any:
    """Return a scheduler with no workers, from the [slurm] section less `jobs`."""
    with needs_extra("slurm", "A [slurm] section"):
        from dask_jobqueue import SLURMCluster

    defaults: dict[str, Any] = {"processes": 1, "security": True, "shared_temp_directory": str(Path.cwd())}
    try:
        scheduler = {"dashboard_address": None, **options.get("scheduler_options", {})}
        arguments = options.get("worker_extra_args", dask.config.get("jobqueue.slurm.worker-extra-args", None) or [])
        # dask pauses a worker at 80% of a limit until it spills, and ours hold nothing that it can spill.
        ours: dict[str, Any] = {
            "scheduler_options": scheduler,
            "worker_extra_args": ["--memory-limit", "0", *arguments],
        }
        return SLURMCluster(**defaults | options | ours)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The [slurm] section is not what dask-jobqueue's SLURMCluster takes: {error}") from error


def job_script(cluster: Any) -> str:
    """Return the batch script that starts workers for this cluster."""
    address = cluster.scheduler.contact_address or cluster.scheduler.address
    return cluster.job_cls(address, name=WORKER_NAME, **cluster.new_spec["options"]).job_script()


class SlurmJobs:
    """Keeps `wanted` jobs of one script in the queue or running."""

    def __init__(self, script: str, wanted: int, log_directory: str | None = None) -> None:
        self._script = script
        self._wanted = wanted
        self._logs = f"the jobs' logs in {log_directory}" if log_directory else "the jobs' slurm-*.out files"
        self._jobs: dict[str, Job] = {}
        self._clusters: list[str] = []
        self._false_starts = 0
        self._asked = time.monotonic()
        try:
            self._submit()
        except SlurmRefused as error:
            raise UsageError(f"Slurm would not take the workers' job: {error}. Check the [slurm] section.") from error

    def tend(self, workers: Collection[str]) -> Iterator[str]:
        """Replace the jobs that have ended, given the names of the connected workers. Yields warnings."""
        absent = []
        for number, job in self._jobs.items():
            if any(name.startswith(f"slurm-{number}-") for name in workers):
                if not job.joined:
                    self._false_starts = 0
                job.state = "RUNNING"
                job.joined = True
                job.silent_since = None
            else:
                absent.append(number)
        if absent and time.monotonic() - self._asked >= QUEUE_SECONDS:
            self._asked = time.monotonic()
            yield from self._drop_ended(absent)
        while len(self._jobs) < self._wanted and self._false_starts < STARTS_A_JOB * self._wanted:
            try:
                self._submit()
            except SlurmRefused as error:
                self._false_starts += 1
                yield f"Slurm would not take another job: {error}."
                break
        if not self._jobs and self._false_starts >= STARTS_A_JOB * self._wanted:
            raise PipelineError(
                f"{self._false_starts} Slurm jobs in a row brought no worker. Read {self._logs}, and check that the "
                "nodes can run this Python and reach this machine (`interface` in [slurm]). Finished work is kept."
            )

    def summary(self) -> str:
        return ", ".join(f"job {number} is {job.state}" for number, job in self._jobs.items())

    def close(self) -> None:
        self._cancel(list(self._jobs))

    def _submit(self) -> None:
        number, _, cluster = _slurm("sbatch", "--parsable", script=self._script).splitlines()[-1].partition(";")
        self._clusters = [f"--clusters={cluster}"] if cluster else []
        self._jobs[number] = Job()

    def _drop_ended(self, absent: list[str]) -> Iterator[str]:
        try:
            flags = "--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%r"
            rows = [line.split("|", 2) for line in _slurm("squeue", *self._clusters, *flags).splitlines()]
        except SlurmRefused as error:  # A busy controller often answers the next time.
            for number in absent:
                self._jobs[number].state = f"unknown ({error})"
            return
        listed = {row[0]: row[1:] for row in rows if len(row) == 3}
        for number in absent:
            job = self._jobs[number]
            state, reason = listed.get(number, ("GONE", "None"))
            job.state = state if reason == "None" else f"{state} ({reason})"
            job.silent_since = (job.silent_since or self._asked) if state == "RUNNING" else None
            stuck = job.silent_since is not None and self._asked - job.silent_since >= JOIN_SECONDS
            if state in ENDED or stuck or "requeued held" in reason.replace("_", " "):
                self._cancel([number])
                del self._jobs[number]
                self._false_starts = 0 if job.joined else self._false_starts + 1
                what = "has lost its worker" if job.joined else f"never brought a worker (see {self._logs})"
                yield f"Slurm job {number} {what}. It was {job.state}."

    def _cancel(self, numbers: list[str]) -> None:
        if numbers:
            subprocess.run(["scancel", *self._clusters, *numbers], capture_output=True)


def _slurm(*command: str, script: str = "") -> str:
    # A user's own defaults for squeue could hide our jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(command, input=script, capture_output=True, text=True, env=environment)
    except FileNotFoundError as error:
        raise SlurmRefused(f"there is no {command[0]} command here") from error
    if done.returncode:
        raise SlurmRefused(" ".join(done.stderr.split()))
    return done.stdout
