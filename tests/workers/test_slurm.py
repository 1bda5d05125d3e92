"""Against stand-ins for Slurm's commands. benchmarks/slurm.py runs the real ones."""

import os
import shlex
from contextlib import closing
from pathlib import Path

import pytest
from distributed.cli.dask_worker import main as dask_worker

from wsi_pipeline.runner.workers import slurm
from wsi_pipeline.runner.workers.cluster import ClusterEngine
from wsi_pipeline.runner.workers.slurm import SlurmJobs
from wsi_pipeline.settings.sections import JobSettings
from wsi_pipeline.stages.common.errors import PipelineError

COMMANDS = {
    "sbatch": "[ -e full ] && { echo QOSMaxSubmitJob >&2; exit 1; }; cat > script; echo >> jobs; wc -l < jobs",
    "squeue": "cat queue",
    "scancel": 'echo "$@" >> cancelled',
}


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "QUEUE_SECONDS", 0)
    for name, text in COMMANDS.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)


def tend(jobs, queue, *workers):
    Path("queue").write_text(queue)
    return " ".join(jobs.tend(workers))


def test_jobs_that_die_at_start_up_are_replaced_and_then_an_error():
    Path("queue").write_text("1|FAILED|NonZeroExitCode\n")
    section = {"cores": 2, "processes": 2, "memory": "1GB", "interface": "lo", "worker_extra_args": ["--no-dashboard"]}
    said = []
    with closing(ClusterEngine(JobSettings(), section, None)) as engine, pytest.raises(PipelineError, match="3 Slurm"):
        list(engine.map([print], lambda event: said.append(event["warning"])))
    assert len(said) == 3 and "job 1 never brought a worker" in said[0] and "FAILED (NonZeroExitCode)" in said[0]

    command = shlex.split(Path("script").read_text().splitlines()[-1])[3:]
    keyless = command[: command.index("--tls-ca-file")]  # The keys went with the cluster.
    options = dask_worker.make_context("worker", keyless).params
    assert (options["memory_limit"], options["dashboard"], options["name"]) == ("0", False, slurm.WORKER_NAME)


def test_a_requeued_job_is_waited_for_and_cancelled_ones_are_always_replaced():
    jobs = SlurmJobs("", 1)
    assert tend(jobs, "", "slurm-1-0") == tend(jobs, "1|PENDING|BeginTime") == ""
    assert jobs.summary() == "job 1 is PENDING (BeginTime)"
    for number in range(1, 6):
        assert tend(jobs, "", f"slurm-{number}-1") == ""
        assert "has lost its worker" in tend(jobs, f"{number}|CANCELLED|None")
    jobs.close()
    assert Path("cancelled").read_text().split() == list("123456")


@pytest.mark.parametrize("row", ["1|RUNNING|None", "1|PENDING|launch failed requeued held"])
def test_a_job_that_is_stuck_is_cancelled_and_replaced(row, monkeypatch):
    monkeypatch.setattr(slurm, "JOIN_SECONDS", 0)
    jobs = SlurmJobs("", 1)
    assert "never brought a worker" in tend(jobs, row)
    assert (Path("cancelled").read_text(), jobs.summary()) == ("1\n", "job 2 is PENDING")


def test_a_controller_that_does_not_answer_ends_no_job():
    jobs = SlurmJobs("", 1)
    assert list(jobs.tend([])) == [] and "job 1 is unknown" in jobs.summary()


def test_the_run_goes_on_with_the_jobs_that_slurm_takes():
    jobs = SlurmJobs("", 2)
    Path("full").touch()
    said = [tend(jobs, "", "slurm-1-0") for _ in range(8)]
    assert ["QOSMaxSubmitJob" in each for each in said] == [True] * 6 + [False] * 2
