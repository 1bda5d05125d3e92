"""A finished run, which stays the same run when a later one takes its name."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.models.kept_models import find_model
from wsi_pipeline.models.run_records import (
    ComparisonRecord,
    PredictionRecord,
    RunRecord,
    ScoredRecord,
    Scores,
    TrainingRecord,
)
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.files import PARTIAL
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.stored import Damaged, Place, Stored
from wsi_pipeline.stages.common.digests import checksum, digest
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.common.user_code import UserCode
from wsi_pipeline.stages.evaluate.comparison import Contenders, paired
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions
from wsi_pipeline.stages.tasks.catalogue import TASKS

EMBEDDINGS = "embeddings.npz"
CANDIDATES = "candidates.csv"
CALIBRATION = "calibration.csv"
QUALITY = "qc.csv"
SHARES = "shares.csv"
SELECTION = "selection.csv"
REGIONS = "regions"
FINAL = "final"
WITHOUT_PREDICTIONS = (EMBEDDINGS, CALIBRATION, QUALITY, SHARES, SELECTION)
"""A run with one of these files is opened only by its name, or if no other run is there."""
R = TypeVar("R", bound=RunRecord, covariant=True)
Members = dict[str, list["ScoredRun"]]
"""A comparison's runs by model, one for each seed."""


@dataclass
class Run(Generic[R]):
    """A finished run of any kind. `aggregator` is what the command has named, to load a user's aggregator from."""

    folder: OutputFolder
    stored: Stored[Any]
    aggregator: str | UserCode | None = None
    _seen_as: tuple[int, int] | None = None

    @property
    def record(self) -> R:
        return self.stored.record

    @property
    def path(self) -> Path:
        """Where the run lies now."""
        if not self._seen_as or self._seen_as != _inode(self.stored.place):
            for place in (self.stored.place, *run_places(self.folder)):
                seen_as = _inode(place)
                found = place.read_record(RunRecord)
                if found and (found.key, found.files) == (self.record.key, self.record.files):
                    self.stored = replace(self.stored, place=place)
                    self._seen_as = seen_as
                    break
            else:
                raise Damaged(f"{self.stored.place.root} was removed or damaged just now. Run the command again.")
        return self.stored.place.root

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def key(self) -> str:
        """Covers its very files: a run that was rebuilt on a GPU has other weights under the same settings."""
        return digest(self.record.key, self.record.files)

    @property
    def task(self) -> Task:
        return TASKS[self.record.task]

    @property
    def bags(self) -> BagSource:
        return BagSource(self.folder, self.record.features.name, self.record.stamps)

    def scores(self) -> Scores:
        """Read its metrics.json. Only a run that holds predictions has one."""
        path = self.path / "metrics.json"
        scores = Scores.parse(self.stored.read(path.name), path)
        if not scores:
            raise Damaged(f"{path} is damaged. Delete it, and repeat the command that made it.")
        return scores

    def is_among(self, members: Iterable[tuple[str, str]]) -> bool:
        """Tell whether it is one of these runs, given as names and keys, even if it has since lost its name."""
        names = [name for name, key in members if key == self.record.key]
        return any(self.name == name or self.name.startswith(kept_name(name, self.record.key)) for name in names)


class ScoredRun(Run[ScoredRecord]):
    """A run that holds predictions, and can find the model that made them."""

    @cached_property
    def predictions(self) -> Predictions:
        return self.record.predictions()

    @cached_property
    def held_out(self) -> dict[str, Predictions]:
        """A training's predictions for each cohort of `--holdout`."""
        return self.record.held_out_predictions() if isinstance(self.record, TrainingRecord) else {}

    @property
    def all_parts(self) -> list[Part]:
        """The parts of its predictions, and then those of any held-out cohorts."""
        return [part for predictions in (self.predictions, *self.held_out.values()) for part in predictions.parts]

    def scored(self) -> list[Scored]:
        return self.predictions.scored(self.task.scoring)

    def model(self) -> SavedModel:
        """Return the very model that made its predictions, ready to run."""
        return self.saved_model().trusting(self.aggregator, by_hash=True)

    def saved_model(self) -> SavedModel:
        """Return that model without any code of a user's."""
        if isinstance(self.record, PredictionRecord) and self.record.model:
            model = find_model(self.folder, self.record.model)
            if not model:
                raise Damaged(
                    f"The model that made {self.name} is no longer in {self.folder.root}. "
                    "Repeat the `predict` command, with --model naming a copy of it."
                )
            return model
        return own_model(self)


def own_model(run: Run[RunRecord]) -> SavedModel:
    """Return the model in a run's own folder."""
    model = SavedModel.at(run.path / "model")
    if not model or model.checksum != checksum(run.stored.read("model/model.json")):
        raise Damaged(f"{run.path / 'model'} is damaged. Repeat the command that made it, to rebuild it.")
    return model


class ComparisonRun(Run[ComparisonRecord]):
    """A run that compares other runs."""

    def members(self) -> Members:
        """Return its runs. They are found by key, since a later run may have taken a name."""
        return {
            model: [self._member(name, key) for name, key in runs.items()]
            for model, runs in self.record.members.items()
        }

    def _member(self, name: str, key: str) -> ScoredRun:
        for place in (run_at(self.folder.run(name)), *kept_places(self.folder, name, key)):
            stored = place.open(RunRecord)
            if stored and isinstance(stored.record, ScoredRecord) and stored.record.key == key:
                is_named = stored.record.settings["network"]["aggregator"] == str(self.aggregator)
                return ScoredRun(self.folder, stored, self.aggregator if is_named else None)
        raise UsageError(f"The run {name}, which {self.name} sums up, is gone. Repeat the command that made them.")


def run_of(folder: OutputFolder, stored: Stored[Any], aggregator: str | UserCode | None = None) -> Run[RunRecord]:
    """Return a stored run as the class that fits its record."""
    if isinstance(stored.record, ScoredRecord):
        return ScoredRun(folder, stored, aggregator)
    if isinstance(stored.record, ComparisonRecord):
        return ComparisonRun(folder, stored, aggregator)
    return Run(folder, stored, aggregator)


def run_at(path: Path) -> Place:
    return Place(path, "run.json", alone=True)


def run_places(folder: OutputFolder) -> Iterator[Place]:
    """Yield the place of every run."""
    return (run_at(path.parent) for path in sorted(folder.runs.glob("*/run.json")) if path.parent.suffix != PARTIAL)


def all_runs(folder: OutputFolder) -> list[Run[RunRecord]]:
    """Open every run whose record is whole."""
    opened = (place.open(RunRecord) for place in run_places(folder))
    return [run_of(folder, stored) for stored in opened if stored]


def kept_name(name: str, key: str) -> str:
    """Return what a run is called once another has taken its name."""
    return f"{name}-{key[:8]}"


def kept_places(folder: OutputFolder, name: str, key: str) -> list[Place]:
    """Return where a run may lie that has lost its name to another."""
    return [place for place in run_places(folder) if place.root.name.startswith(kept_name(name, key))]


def paired_members(members: Members) -> Contenders:
    """Return the runs' predictions for the bags that all of them score, or refuse runs that cannot be paired."""
    task = next(iter(members.values()))[0].task
    return paired(task, {model: [run.predictions for run in runs] for model, runs in members.items()})


def paired_held_out(members: Members) -> dict[str, Contenders]:
    """Return the same for each held-out cohort that all of the runs have scored."""
    everyone = [run for runs in members.values() for run in runs]
    cohorts = {}
    for name in everyone[0].held_out:
        if all(name in run.held_out and run.held_out[name].scored_parts for run in everyone):
            models = {model: [run.held_out[name] for run in runs] for model, runs in members.items()}
            cohorts[name] = paired(everyone[0].task, models)
    return cohorts


def open_run(folder: OutputFolder, name: str | None, aggregator: str | UserCode | None = None) -> Run[RunRecord]:
    """Open the named run, or else the only one, or else the default aggregator's."""
    names = [place.root.name for place in run_places(folder)]
    predicting = [run for run in names if not _holds_no_predictions(folder.runs / run)] or names
    name = name or (predicting[0] if len(predicting) == 1 else "deltamil")
    if stored := run_at(folder.run(name)).open(RunRecord):
        return run_of(folder, stored, aggregator)
    if name in names:
        raise Damaged(f"{folder.run(name) / 'run.json'} is damaged. Repeat the command that made it, to rebuild it.")
    choices = f"Choose one with --name: {listing(names, 30)}" if names else "Train or predict first, or check --out."
    raise UsageError(f"{folder.runs} has no run called {name!r}. {choices}")


def _holds_no_predictions(run: Path) -> bool:
    return any((run / name).exists() for name in WITHOUT_PREDICTIONS)


def _inode(place: Place) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        found = place.file(place.record).stat()
        return found.st_ino, found.st_mtime_ns
    return None
