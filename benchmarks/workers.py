"""Two one-core dask workers against one, on the same slides. Each cluster is real, and on loopback.

    python benchmarks/workers.py cohort/slides

Needs Linux, for pinning each worker to a core.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import distributed
import psutil
from measuring import PIPELINE, measure


@contextmanager
def dask_cluster(workers: int, pinned: bool = False, nanny: bool = True) -> Iterator[tuple[str, list[psutil.Popen]]]:
    """Start `dask scheduler` and `dask worker` processes, and give the address and the workers."""

    def start(*arguments: object, core: int | None = None) -> psutil.Popen:
        command = [sys.executable, "-m", "dask", *map(str, arguments), "--host", "127.0.0.1", "--no-dashboard"]
        process = psutil.Popen(
            ["taskset", "-c", str(core)] * (core is not None) + command,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=scratch,
        )
        stack.callback(stop, process)
        return process

    def stop(process: psutil.Popen) -> None:
        if process.poll() is None:
            for each in [process, *process.children(recursive=True)]:
                each.kill()
            process.wait()

    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        contact = ["--scheduler-file", Path(scratch, "scheduler.json"), "--dashboard-address", "127.0.0.1:0"]
        start("scheduler", "--port", 0, *contact)
        cores = sorted(os.sched_getaffinity(0))
        options = ["--nthreads", 1, "--memory-limit", 0, "--nanny" if nanny else "--no-nanny"]
        started = [start("worker", *contact, *options, core=cores[i] if pinned else None) for i in range(workers)]
        with distributed.Client(scheduler_file=str(contact[1]), set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=120)
            address = client.scheduler.address
        yield address, started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", nargs="+")
    slides, seconds = parser.parse_args().slides, {}
    print("| Workers | Whole command, s | Ratio |\n|--:|--:|--:|")
    for workers in (1, 2):
        with dask_cluster(workers, pinned=True) as (address, _), tempfile.TemporaryDirectory() as out:
            seconds[workers] = measure(*PIPELINE, "extract", *slides, "--out", out, "--scheduler", address).seconds
        print(f"| {workers} | {seconds[workers]:.1f} | {seconds[1] / seconds[workers]:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
