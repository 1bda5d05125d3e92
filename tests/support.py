"""Driving the real command line."""

import csv
import json
import subprocess
import time
from pathlib import Path

import tifffile
import zarr
from measuring import PIPELINE


def cli(*arguments, status=0, prefix=PIPELINE, **options):
    """Run a command and check its exit status. No ending may show a traceback."""
    done = subprocess.run([*prefix, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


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
