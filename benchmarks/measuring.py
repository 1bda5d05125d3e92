"""What the benchmarks share: the data folder, scores as table cells, and whole processes timed from outside."""

import csv
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

PIPELINE = [sys.executable, "-m", "wsi_pipeline"]


class Measured(NamedTuple):
    seconds: float
    gigabytes: float
    output: str


def data_folder() -> Path:
    if not (folder := os.environ.get("WSI_PIPELINE_DATA")):
        sys.exit("Set WSI_PIPELINE_DATA to the folder of real data (docs/development.md).")
    return Path(folder)


def cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def headline_cells(comparison: Path) -> dict[str, str]:
    """Return each compared model's AUC or C-index, with its interval, as the docs' tables show it."""
    return {
        row["model"]: "{:.3f} ({:.3f}–{:.3f})".format(*(float(row[key]) for key in ("mean", "ci_low", "ci_high")))
        for row in csv.DictReader((comparison / "comparison.csv").read_text().splitlines())
        if row["metric"] in ("auc", "c_index")
    }


def checkout(commit: str, root: Path) -> dict[str, str]:
    """Return the environment in which `wsi_pipeline` is that commit's."""
    root.mkdir()
    archive = root / "code.tar"
    subprocess.run(["git", "-C", Path(__file__).parents[1], "archive", "--output", archive, commit], check=True)
    subprocess.run(["tar", "-xf", archive], cwd=root, check=True)
    package = (root / "pipeline").rename(root / "wsi_pipeline")
    for name in ("stages", "workflows"):
        (root / name).rename(package / name)
    return os.environ | {"PYTHONPATH": str(root)}


def children_seconds() -> float:
    """Return the CPU seconds of all child processes that have ended."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(*command: object) -> Measured:
    """Run a command. Memory is the peak, sampled ten times a second, of its whole tree's resident memory."""
    with tempfile.TemporaryFile("w+") as log:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired, psutil.TimeoutExpired):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
                process.wait(0.1)
        seconds = time.perf_counter() - began
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{command} ended with status {process.returncode}:\n{output}")
    return Measured(seconds, peak / 1e9, output)
