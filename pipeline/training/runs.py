"""A finished run: reading one, and publishing one without destroying another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np

from wsi_pipeline.console import say
from wsi_pipeline.files import Record, read_record, remove, unfinished, write_record
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.errors import UsageError, listing
from wsi_pipeline.stages.evaluate.metrics import Scored
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions
from wsi_pipeline.stages.tasks.catalogue import TASKS, Task


@dataclass(frozen=True)
class Run:
    """`record` is run.json: the settings, the cohort's flow, and every prediction with its sample."""

    path: Path
    record: Record

    @property
    def name(self) -> str:
        return self.path.name.removesuffix(".partial")

    @property
    def task(self) -> Task:
        return TASKS[self.record["task"]]

    @property
    def classes(self) -> list[str]:
        return self.record["classes"]

    @cached_property
    def parts(self) -> list[Part]:
        return [
            Part(
                part["name"],
                part["fold"],
                [Sample(**sample | {"slides": tuple(sample["slides"])}) for sample in part["samples"]],
                np.array(part["output"]),
                part["scored_rows"],
                part["confidence"],
                np.array(part["fold_outputs"]) if "fold_outputs" in part else None,
                part.get("columns", {}),
            )
            for part in self.record["parts"]
        ]

    @property
    def predictions(self) -> Predictions:
        level, patients_known, labelled = (self.record[name] for name in ("level", "patients_known", "labelled"))
        coverage = self.record["settings"]["evidence"]["coverage"]
        return Predictions(self.parts, self.classes, level, patients_known, labelled, coverage)

    def scored(self) -> list[Scored]:
        return self.predictions.scored(self.task)

    def metrics(self) -> Record:
        return read_record(self.path / "metrics.json") or {"metrics": {}}


def part_record(part: Part) -> Record:
    record = {
        "name": part.name,
        "fold": part.fold,
        "samples": [asdict(sample) for sample in part.samples],
        "output": part.output.tolist(),
        "scored_rows": part.scored_rows,
        "confidence": part.confidence,
    }
    if part.fold_outputs is not None:
        record |= {"fold_outputs": part.fold_outputs.tolist(), "columns": part.columns}
    return record


def folds_by_model(members: dict[str, list[Run]]) -> dict[str, list[Scored]]:
    return {model: [fold for run in runs for fold in run.scored()] for model, runs in members.items()}


def open_run(folder: OutputFolder, name: str | None) -> Run:
    """Open the named run, or else the only one, or else the default aggregator's."""
    names = [path.parent.name for path in sorted(folder.runs.glob("*/run.json")) if path.parent.suffix != ".partial"]
    name = name or (names[0] if len(names) == 1 else "deltamil")
    if not (record := read_record(folder.run(name) / "run.json")):
        choices = (
            f"Choose one with --name: {listing(names, 30)}" if names else "Train or predict first, or check --out."
        )
        raise UsageError(f"{folder.runs} has no run called {name!r}. {choices}")
    return Run(folder.run(name), record)


def member_runs(folder: OutputFolder, comparison: Run) -> dict[str, list[Run]]:
    """Return a comparison's runs by model. They are found by key, since a later run may have taken a name."""

    def find(name: str, key: str) -> Run:
        for path in (folder.run(name), _aside(folder.run(name), key)):
            if (record := read_record(path / "run.json")) and record["key"] == key:
                return Run(path, record)
        raise UsageError(f"The run {name} of the comparison {comparison.name} is gone. Repeat the `compare` command.")

    members = comparison.record["members"]
    return {model: [find(name, key) for name, key in runs.items()] for model, runs in members.items()}


def cached_run(folder: OutputFolder, name: str, key: str) -> Run | None:
    """Return the run with this key if it is whole, bringing it back if a later run had set it aside.

    The caller holds the lock on runs.
    """
    path = folder.run(name)
    for candidate in (path, _aside(path, key)):
        record = read_record(candidate / "run.json")
        if record and record["key"] == key and all((candidate / file).is_file() for file in record["files"]):
            if candidate != path:
                _set_aside(path)
                candidate.rename(path)
            remove(unfinished(path))
            return Run(path, record)
    return None


@contextmanager
def publishing(folder: OutputFolder, name: str, record: Record) -> Iterator[Run]:
    """Build a run under a temporary name, then give it the real one. The caller holds the lock on runs."""
    path = folder.run(name)
    staging = unfinished(path)
    remove(staging)
    staging.mkdir(parents=True)
    yield Run(staging, record)
    record["files"] = sorted(file.relative_to(staging).as_posix() for file in staging.rglob("*") if file.is_file())
    write_record(staging / "run.json", record, indent=None)
    _set_aside(path)
    staging.rename(path)


def _aside(path: Path, key: str) -> Path:
    return path.with_name(f"{path.name}-{key[:8]}")


def _set_aside(path: Path) -> None:
    if path.exists():
        first = _aside(path, (read_record(path / "run.json") or {"key": "earlier"})["key"])
        names = (first.with_name(f"{first.name}-{number}") if number > 1 else first for number in count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        say(f"The earlier run called {path.name} is kept as {kept.name}.")
