"""A real dask cluster on loopback, as a user would start one for `--scheduler`."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import distributed
import psutil


@contextmanager
def dask_cluster(workers, pinned=False, nanny=True):
    """Start `dask scheduler` and `dask worker` processes, and give the address and the workers.

    With `pinned`, each worker has a core of its own, which needs Linux.
    """

    def start(*arguments, core=None):
        command = [sys.executable, "-m", "dask", *map(str, arguments), "--host", "127.0.0.1", "--no-dashboard"]
        if core is not None:
            command = ["taskset", "-c", str(core), *command]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=scratch)
        stack.callback(_stop, process)
        return process

    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        scheduler_file = Path(scratch, "scheduler.json")
        contact = ["--scheduler-file", scheduler_file, "--dashboard-address", "127.0.0.1:0"]
        start("scheduler", "--port", 0, *contact)
        cores = sorted(os.sched_getaffinity(0))
        options = ["--nthreads", 1, "--memory-limit", 0, "--nanny" if nanny else "--no-nanny"]
        started = [start("worker", *contact, *options, core=cores[i] if pinned else None) for i in range(workers)]
        with distributed.Client(scheduler_file=str(scheduler_file), set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=120)
            address = client.scheduler.address
        yield address, started


def _stop(process):
    if process.poll() is None:
        for member in [process, *process.children(recursive=True)]:
            member.kill()
        process.wait()
