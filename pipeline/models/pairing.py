"""The run that compares finished runs: those that a comparison has just trained, or those that `--runs` names."""

from dataclasses import dataclass
from pathlib import Path

from wsi_pipeline.features.set_choice import made_with, tell_apart
from wsi_pipeline.models.run_records import Account, ComparisonRecord, RunRecord
from wsi_pipeline.models.run_step import RunStep
from wsi_pipeline.models.runs import ComparisonRun, Members, ScoredRun, open_run, paired_held_out, paired_members
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.settings.flags import as_typed
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.comparison import comparison_rows
from wsi_pipeline.stages.evaluate.predictions import Predictions, Row

BESIDE_RUNS = ("compare.runs", "name", "out", "jobs.", "slurm")
"""How the names begin of the settings that a comparison of finished runs can be given."""


@dataclass(frozen=True)
class ComparisonStep(RunStep):
    """Writes comparison.csv from the finished runs of each model, and the same for their held-out cohorts."""

    trained_them: bool

    def fill(self, partial: Path, members: Members, account: Account) -> RunRecord:
        first = next(iter(members.values()))[0]
        feature_sets = _describe_feature_sets(members)

        def named(row: Row) -> Row:
            return row | {"features": members[row["model"]][0].record.features.name} if feature_sets else row

        table = list(map(named, comparison_rows(first.task, paired_members(members))))
        write_atomic(partial / "comparison.csv", write_csv(table))
        external = [
            {"cohort": cohort} | named(row)
            for cohort, models in paired_held_out(members).items()
            for row in comparison_rows(first.task, models)
        ]
        if external:
            write_atomic(partial / "external_comparison.csv", write_csv(external))
        return self.record(
            ComparisonRecord,
            account,
            **first.record.described(),
            patients_known=first.record.patients_known,
            members={model: {run.name: run.record.key for run in runs} for model, runs in members.items()},
            table=table,
            external=external,
            feature_sets=feature_sets,
            site_checks=_site_checks(members) if self.trained_them else {},
            corrected=first.record.corrected,
            trained_them=self.trained_them,
        )


def compare_members(
    folder: OutputFolder, name: str, members: Members, account: Account, trained_them: bool = True
) -> ComparisonRun:
    """Return the comparison of these runs, and make it if need be."""
    key = digest([(model, [(run.name, run.key) for run in runs]) for model, runs in members.items()], trained_them)
    return ComparisonRun(folder, ensure(ComparisonStep(folder, name, key, trained_them), members, account))


def check_finished_runs(name: str, settings: Settings) -> None:
    """Refuse a `--runs` that compares nothing, or that comes with what only a training would read."""
    runs = settings.compare.runs
    if len(runs) < 2:
        raise UsageError("--runs takes two or more finished runs, as in --runs a,b. `wsi-pipeline runs` lists them.")
    if name in runs:
        raise UsageError(f"The comparison would take the name of the run {name}. Give it another --name.")
    if idle := [setting for setting in settings.set_by_call if not setting.startswith(BESIDE_RUNS)]:
        raise UsageError(f"{as_typed(min(idle))} has no effect beside --runs, which trains nothing. Leave it out.")


def compare_finished_runs(folder: OutputFolder, name: str, names: tuple[str, ...]) -> tuple[ComparisonRun, Account]:
    """Compare the named runs on the patients whom all of them score."""
    members = {own: _runs_called(folder, own) for own in names}
    first = members[names[0]][0]
    for own, (run, *_) in members.items():
        if run.task is not first.task:
            raise UsageError(f"{names[0]} does {first.task.name}, and {own} {run.task.name}. Choose runs of one task.")
    warnings = []
    for own, (shared, *_) in paired_members(members).items():
        bags, of = (_scored_bags(predictions) for predictions in (shared, members[own][0].predictions))
        if bags < of:
            warnings.append(f"{own} is scored here on the {bags} of its {of} {shared.level}s that every run has.")
            warn(warnings[-1])
    account = Account(flow=first.record.flow, warnings=warnings)
    return compare_members(folder, name, members, account, trained_them=False), account


def _scored_bags(predictions: Predictions) -> int:
    return len({part.samples[row].id for part in predictions.parts for row in part.scored_rows})


def _runs_called(folder: OutputFolder, name: str) -> list[ScoredRun]:
    """Return the run of this name or, if that sums up one model's seeds, the run of each."""
    if not (folder.run(name) / "run.json").exists():
        raise UsageError(f"--runs: {folder.runs} has no run called {name!r}. `wsi-pipeline runs` lists them.")
    run = open_run(folder, name)
    if isinstance(run, ScoredRun):
        return [run]
    if isinstance(run, ComparisonRun) and len(run.record.members) == 1:
        return next(iter(run.members().values()))
    raise UsageError(f"--runs: {name} has no predictions of its own. Name runs of `train` or `predict`.")


def _site_checks(members: Members) -> dict[str, Json]:
    """It is of the linear floor, so the first run on a feature set speaks for all."""
    checks: dict[str, Json] = {}
    for run, *_ in members.values():
        if check := run.scores().model_dump().get("site_check"):
            checks.setdefault(run.record.features.name, check)
    return checks


def _describe_feature_sets(members: Members) -> dict[str, str]:
    facts = {}
    for run, *_ in members.values():
        features = run.record.features
        made = made_with(features.settings, features.tissue_finder)
        facts[features.name] = dict(features.identity) | {"width": features.width, "masks": features.masks} | made
    return tell_apart(facts) if len(facts) > 1 else {}
