"""The list of a folder's runs. Each run keeps a short summary, so that listing hundreds reads no predictions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from wsi_pipeline.models.derived import RECORDS, DerivedStep
from wsi_pipeline.models.differences import flat_settings
from wsi_pipeline.models.run_records import Derived, Provenance, RepeatedRecord, RunRecord, ScoredRecord, TrainingRecord
from wsi_pipeline.models.runs import Run, run_of, run_places
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.files import read_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.runner.stored import Damaged, Place
from wsi_pipeline.settings.effects import is_for_networks

SUMMARY = "summary"
FIRST_COLUMNS = ("name", "kind", "date", "aggregator", "target", "features")
SCORE_COLUMNS = ("metric", "validation_score", "test_score")
PROVENANCE_COLUMNS = ("command", "version", "slurm_job")
SHOWN_ANYWAY = ("network.aggregator", "labels.target", "labels.time")


class RunSummary(Derived):
    """A run's line in the list. `settings` are a training's, by their dotted names."""

    kind: str
    provenance: Provenance
    features: str
    aggregator: str | None = None
    target: str | None = None
    settings: Json = {}
    metric: str | None = None
    validation_score: float | None = None
    test_score: float | None = None


class SummaryStep(DerivedStep[RunSummary]):
    kind = RunSummary

    def fill(self, partial: Path) -> RunSummary:
        return _summarise(self.run, self.key)


def ensure_summary(run: Run) -> None:
    ensure(SummaryStep(run.folder, run, SUMMARY, ""))


def list_runs(folder: OutputFolder) -> list[dict[str, Any]]:
    """Return a row for each run, the best validation score first, with the settings in which trainings differ."""
    found = {place.root.name: _summary_at(folder, place) for place in run_places(folder)}
    summaries = {name: summary for name, summary in found.items() if summary}
    varied = _varied_settings([summary.settings for summary in summaries.values()])
    columns = (*FIRST_COLUMNS, *varied, *SCORE_COLUMNS, *PROVENANCE_COLUMNS)
    rows = []
    for name, summary in summaries.items():
        values = vars(summary) | vars(summary.provenance) | {"name": name}
        values |= {setting: summary.settings.get(setting) for setting in varied}
        rows.append({column: values[column] for column in columns})
    return sorted(rows, key=lambda row: (row["validation_score"] is None, -(row["validation_score"] or 0)))


def _summary_at(folder: OutputFolder, place: Place) -> RunSummary | None:
    summary = read_record(place.root / RECORDS / f"{SUMMARY}.json", RunSummary)
    if summary:
        return summary
    stored = place.open(RunRecord)
    if not stored:
        warn(f"{place.file(place.record)} is damaged, so that run is not listed. Repeat the command that made it.")
        return None
    try:
        return _summarise(run_of(folder, stored), key="")
    except Damaged as error:
        warn(f"{place.root.name} is not listed: {error}")
        return None


def _summarise(run: Run, key: str) -> RunSummary:
    record = run.record
    written = datetime.fromtimestamp((run.path / "run.json").stat().st_mtime, UTC).isoformat(timespec="seconds")
    provenance = record.provenance or Provenance(date=written, version=record.versions.get("wsi-pipeline"))
    summary = RunSummary(key=key, kind=record.kind, provenance=provenance, features=record.features.name)
    settings = flat_settings(getattr(record, "settings", {}))
    summary.target = settings.get("labels.target") or settings.get("labels.time")
    if isinstance(record, ScoredRecord | RepeatedRecord):
        summary.aggregator = settings.get("network.aggregator")
        summary.metric = run.task.scoring.headline
        summary.test_score = run.scores().metrics.get(summary.metric, {}).get("mean")
    if isinstance(record, TrainingRecord):
        is_linear = summary.aggregator == "linear"
        summary.settings = {
            name: value for name, value in settings.items() if not (is_linear and is_for_networks(name))
        }
        summary.validation_score = record.validation_score
    return summary


def _varied_settings(of_runs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Name the settings that have several values. An option that only some aggregators take counts among those."""
    values = defaultdict(set)
    for settings in of_runs:
        for name, value in settings.items():
            values[name].add(repr(value))
    trainings = [settings for settings in of_runs if settings]
    tuned_by_some = {name for name in values if name.startswith("tune.") and any(name not in run for run in trainings)}
    return sorted(({name for name, seen in values.items() if len(seen) > 1} | tuned_by_some) - set(SHOWN_ANYWAY))
