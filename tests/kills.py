"""Killing jobs at seeded random moments, and checking that they end as an unbroken one does.

A moment is a count of changes to the output folder, so kills fall where writing happens and not during imports.
The count starts at each stage in turn, so that the short stages are struck too.
Whenever the job finishes, its folder must equal the unbroken run's, file for file. Then it starts afresh.
"""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from fixtures import tiny_encoder_flags, tissue_pixels, write_small_cohort, write_svs

PIPELINE = [sys.executable, "-m", "wsi_pipeline"]
BLOWS = ("SIGKILL to all", "SIGKILL to all", "SIGKILL to the parent", "SIGKILL to the worker", "SIGTERM to all")
STAGES = {"tissue": "segment", "tiles": "tile", "features": "extract", "checkpoints": "train", "runs": "publish"}
MOST_CHANGES = {"segment": 6, "tile": 4, "extract": 60, "train": 15, "publish": 3}
LONGEST_RUN_SECONDS = 600


def undated(path: Path) -> bytes:
    """Return a file's content, less what says when and by which command a run was made."""
    if path.name not in ("run.json", "summary.json"):
        return path.read_bytes()
    return json.dumps(json.loads(path.read_bytes()) | {"provenance": None, "checksum": None}).encode()


def contents(out: Path) -> dict[str, bytes | None]:
    """Return every file and folder, debris included. Job records hold dates, so only their debris counts."""
    paths = {path.relative_to(out).as_posix(): path for path in out.rglob("*")}
    return {
        name: undated(path) if path.is_file() else None
        for name, path in paths.items()
        if not name.startswith((".locks", "jobs/")) or name.endswith(".partial")
    }


def listing(out: Path) -> dict[str, set[tuple[str, int]]]:
    """Return what each stage has written so far."""
    found: dict[str, set[tuple[str, int]]] = {stage: set() for stage in STAGES.values()}
    for name, stage in STAGES.items():
        for parent, _, files in os.walk(out / name):
            for file in files:
                with suppress(FileNotFoundError):
                    found[stage].add((f"{parent}/{file}", os.lstat(f"{parent}/{file}").st_ino))
    return found


def run_and_kill(command: list[str], out: Path, rng: random.Random, start: str = "segment") -> str | None:
    """Return the stage in which the blow fell, `start` or a later one, or None if the job finished first."""
    changes = rng.randint(1, MOST_CHANGES[start])
    blow = rng.choice(BLOWS)
    before = listing(out)
    stage = ""
    counted = list(before)[list(before).index(start) :]
    job = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True, text=True)
    deadline = time.monotonic() + LONGEST_RUN_SECONDS
    while changes and job.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
        now = listing(out)
        if changed := [name for name in counted if now[name] != before[name]]:
            changes -= 1
            stage = changed[-1]
            before = now
    struck = job.poll() is None
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        if struck and blow == "SIGKILL to the parent":
            job.kill()
        elif struck and blow == "SIGKILL to the worker":
            for child in job.children():
                child.kill()
            time.sleep(rng.uniform(0, 0.5))  # The job starts another worker, and is then killed too.
            os.killpg(job.pid, signal.SIGKILL)
        elif struck:
            os.killpg(job.pid, signal.SIGTERM if "SIGTERM" in blow else signal.SIGKILL)
    errors = job.communicate(timeout=60)[1]  # An orphaned worker would hold the pipe open.
    assert time.monotonic() < deadline, "the job hung"
    assert job.returncode in (0, -signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM), errors
    return None if job.returncode == 0 else stage


def fault_run(folder: Path, kills: int, seed: int) -> Counter[str]:
    """Return the kills by stage, and the number of finished jobs that were compared."""
    write_small_cohort(folder, 8, 640, 512)
    write_svs(folder / "slides" / "s00.svs", tissue_pixels(3072, 2560))  # Several chunks, so it resumes inside.
    flags = ["--labels", folder / "labels.csv", "--target", "label", "--folds", 2, "--epochs", 6, "--tile-size", 128]
    out = folder / "out"
    rng = random.Random(seed)
    tally = Counter[str]()
    command = list(map(str, [*PIPELINE, "run", folder / "slides", "--out", out, *flags, *tiny_encoder_flags(folder)]))

    shutil.rmtree(out, ignore_errors=True)
    subprocess.run(command, check=True, capture_output=True)
    unbroken = contents(out)
    starts = itertools.cycle(MOST_CHANGES)
    while kills:
        shutil.rmtree(out)
        while kills and (stage := run_and_kill(command, out, rng, next(starts))):
            tally[stage] += 1
            kills -= 1
        if not kills:
            subprocess.run(command, check=True, capture_output=True)
        found = contents(out)
        different = sorted(name for name in found | unbroken if found.get(name, 0) != unbroken.get(name, 0))
        assert not different, f"these differ from the unbroken run's: {different}"
        tally["finished jobs"] += 1
    return tally
