"""Driving the real command line, and making and harming files."""

import csv
import json
import os
import resource
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import tifffile
import zarr
from fork_server import ForkServer
from kills import PIPELINE

from wsi_pipeline.runner.workers.worker import Worker, run_task

FORKS = ForkServer()


class InlineEngine:
    def map(self, tasks, on_event):
        return ((task, run_task(task, Worker(1, 1 << 30, "cpu", 0, on_event))) for task in tasks)


def cli(*arguments, status=0, prefix=PIPELINE, cwd=None, **options):
    """Run a command and check its exit status. No ending may show a traceback.

    It is forked from a server that has the libraries loaded. With `env`, or any other of `subprocess.run`'s options,
    it gets a fresh interpreter, which costs seconds.
    """
    words = list(map(str, arguments))
    if prefix == PIPELINE and not options and FORKS.suits():
        done = FORKS.run("wsi_pipeline", words, cwd, timeout=900)
    else:
        done = subprocess.run([*prefix, *words], capture_output=True, text=True, timeout=900, cwd=cwd, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def with_startup_code(code, folder="."):
    """Return an environment in which every interpreter, workers and readers included, first runs this code."""
    site = Path(folder, "startup").absolute()
    site.mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(code)
    paths = [str(site), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def full_disk(largest_file):
    """Return `cli`'s options for a process whose writes fail. Python would leave its bytecode files cut short."""
    return {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file)),
        "env": os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    }


def start(*arguments, **options):
    command = [*PIPELINE, *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options)


def wait_for(condition, process=None):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        assert process is None or process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    return found


def states(*arguments):
    return {slide["id"]: slide for slide in json.loads(cli("status", "--json", *arguments).stdout)["slides"]}


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def stores(out):
    """Return each slide's features and coordinates, as plain zarr reads them."""
    groups = {path.stem: zarr.open_group(path, mode="r") for path in Path(out).glob("features/*/*.zarr")}
    return {name: (group["features"][:].tobytes(), group["coords"][:].tolist()) for name, group in groups.items()}


def corrupt(path, indices, page=0, how="zeros"):
    """Overwrite stored tiles: whole with zeros, or only their middle, which a lax decoder paints grey."""
    with tifffile.TiffFile(path) as tiff:
        spans = [(tiff.pages[page].dataoffsets[i], tiff.pages[page].databytecounts[i]) for i in indices]
    with Path(path).open("r+b") as file:
        for offset, size in spans:
            file.seek(offset if how == "zeros" else offset + size * 2 // 3)
            file.write(bytes(size) if how == "zeros" else b"\xff\xd9" * 8)


def write_bag(path, features, step=None):
    """Write a bag as CLAM does, with its tiles `step` pixels apart."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as h5:
        h5["features"] = features
        if step:
            h5["coords"] = np.c_[np.arange(len(features)) * step, np.zeros(len(features), int)]


def write_bags(folder, count, seed=0, prefix="s", step=None):
    """Write bags and FOLDER.csv, and return the bags. Every other one is shifted."""
    rng = np.random.default_rng(seed)
    bags = {f"{prefix}{i:02}": (rng.normal(size=(6, 32)) + i % 2).astype(np.float32) for i in range(count)}
    for name, features in bags.items():
        write_bag(f"{folder}/{name}.h5", features, step)
    lines = [f"{name},patient-{name},{'ab'[i % 2]},{40 - 20 * (i % 2) + i},1" for i, name in enumerate(bags)]
    Path(f"{folder}.csv").write_text("\n".join(["slide_id,case_id,label,months,event", *lines]))
    return bags


def rot(path, at=0.5):
    """Flip one bit and keep the file's size and date, as a failing disk does."""
    before = Path(path).stat()
    content = bytearray(Path(path).read_bytes())
    content[int(at * (len(content) - 1))] ^= 1
    Path(path).write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
