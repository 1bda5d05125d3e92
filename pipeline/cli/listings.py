"""The tables that `status`, `extractors` and `settings` print."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import get_args

from wsi_pipeline.features.records import Progress
from wsi_pipeline.features.set_record import Status
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.runner.console import duration, printable, size, table
from wsi_pipeline.runner.files import read_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job import running_jobs
from wsi_pipeline.runner.job_records import Pace
from wsi_pipeline.settings.config import flatten, recipes
from wsi_pipeline.settings.sections import FIELDS, Settings
from wsi_pipeline.stages.common.user_code import registered
from wsi_pipeline.stages.extract.encoders.catalogue import ENCODERS

MOST_LISTED = 20


def status_text(folder: OutputFolder, states: list[SlideState]) -> str:
    counts = Counter(state.status for state in states)
    tiles = sum(state.tiles or 0 for state in states if state.status == "done")
    lines = [
        "Slides: " + ", ".join(f"{counts[status]} {status}" for status in get_args(Status)) + f"; {tiles} tiles stored."
    ]
    running = running_jobs(folder)
    lines += [f"Running: {job.job} on {job.host}, pid {job.pid}, since {job.started}" for job in running]
    lines += _speed(folder, bool(running))
    for status in ("failed", "partial", "no_tissue"):
        found = [state for state in states if state.status == status]
        lines += [printable(f"{status}: {state.id}: {state.message}") for state in found[:MOST_LISTED]]
        if len(found) > MOST_LISTED:
            lines.append(f"{status}: and {len(found) - MOST_LISTED} more; --json lists all.")
    parts = ["tissue", "tiles", "checkpoints", "features/*", "runs/*"]
    paths = [path for part in parts for path in sorted(folder.root.glob(part)) if path.is_dir()]
    rows = [[path.relative_to(folder.root), size(_disk_use(path))] for path in paths]
    return "\n".join([*lines, "", table(["folder", "disk"], rows)])


def extractors_text() -> str:
    rows = [
        [spec.name, spec.width, spec.licence, "on request" if spec.gated else "open", spec.repo]
        for spec in ENCODERS.values()
    ]
    rows += [[name, "", "", "installed", ""] for name in registered("extractor")]
    listed = table(["extractor", "width", "licence", "access", "huggingface.co/"], rows)
    others = "Any other timm model is timm:NAME, and your own is MODULE:FUNCTION."
    return f"{listed}\n\n{others} Confirm a licence on the model's own page."


def settings_text(settings: Settings) -> str:
    values = flatten(settings.model_dump(mode="json"), "settings")
    meanings = {name: field.description or "" for name, field in FIELDS.items()}
    rows = [[name, value, meanings.get(name, "")] for name, value in values.items()]
    return f"{table(['setting', 'value', 'meaning'], rows)}\n\nRecipes for --config: {', '.join(recipes())}"


def _speed(folder: OutputFolder, running: bool) -> list[str]:
    """Say how fast the slides now in hand are going, and how fast the last job that encoded any went."""
    lines = []
    for path in sorted(folder.root.glob("features/*/*.zarr.partial/progress.json"))[:MOST_LISTED] if running else ():
        if progress := read_record(path, Progress):
            slide = path.parent.name.removesuffix(".zarr.partial")
            lines.append(printable(f"Speed: {slide}, {progress.tiles_per_second:.1f} tiles/s"))
    if pace := read_record(folder.jobs / "pace.json", Pace):
        speed = pace.encoded / pace.seconds
        lines.append(f"Latest job: {pace.encoded} tiles in {duration(pace.seconds)}, {speed:.1f} tiles/s a worker.")
    return lines


def _disk_use(root: Path) -> int:
    total = 0
    for parent, _, names in os.walk(root):
        for name in names:
            with suppress(FileNotFoundError):  # A running job renames files under us.
                total += os.lstat(f"{parent}/{name}").st_size
    return total
