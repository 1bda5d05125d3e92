"""A screen: one training for each of several targets, each on the patients who have it, in one table."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.records import Features
from wsi_pipeline.models.cohorts import target_settings, training_cohort
from wsi_pipeline.models.run_records import Account, RunRecord, ScreenRecord
from wsi_pipeline.models.run_step import RunStep, account_of
from wsi_pipeline.models.runs import run_of
from wsi_pipeline.models.training.experiment import Experiment, plan_experiments, read_tables
from wsi_pipeline.models.training.running import Summary, Training, train_all
from wsi_pipeline.runner.console import say, warn
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import checked_name
from wsi_pipeline.runner.job import Job
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.cohort.reader import CohortReader
from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.common.user_code import folder_safe
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.screening import FEWEST_CASES, cohort_cells, score_cells, screen_rows
from wsi_pipeline.stages.tasks.catalogue import TASKS


class ScreenStep(RunStep):
    """Writes screen.csv."""

    def fill(self, partial: Path, rows: list[Row], task: str, features: Features, account: Account) -> RunRecord:
        write_atomic(partial / "screen.csv", write_csv(rows))
        return self.record(ScreenRecord, account, task=task, features=features, table=rows)


def train_screen(job: Job, name: str, settings: Settings, features: FeatureSet) -> Training:
    """Train every target that can be. What is wrong with one target stops no other."""
    reader = read_tables(features, settings)
    say(f"Features: {features.name}")
    cells = {target: Row() for target in settings.labels.screen}
    planned = {}
    for target, row in cells.items():
        try:
            run_name = checked_name(f"{name}-{folder_safe(target)}", "--target")
            planned[target] = _plan_target(run_name, target, settings, features, reader, row)
        except UsageError as error:
            row["note"] = f"Not tested. {error}"
    _warn_once(cells, planned)
    if not planned:
        raise UsageError("None of the targets can be trained on. The warnings above say why.")

    training = train_all(job, list(planned.values()), features)
    task = next(iter(planned.values())).task
    for target, experiment in planned.items():
        if trained := training.runs.get(experiment.name):
            cells[target] |= score_cells(task, trained.run.scores().model_dump()) | {"run": experiment.name}
        else:
            cells[target]["note"] = "Its training failed."
    rows = screen_rows(cells)
    key = digest("screen", rows, [trained.run.key for trained in training.runs.values()])
    slides = sorted({slide for experiment in planned.values() for slide in experiment.stamps})
    account = account_of(features, Cohort(task.name, "slide", ()), ())
    stored = ensure(ScreenStep(job.folder, name, key), rows, task.name, features.describe(slides), account)
    training.summary = Summary(run_of(job.folder, stored), account)
    return training


def _plan_target(
    name: str, target: str, settings: Settings, features: FeatureSet, reader: CohortReader, row: Row
) -> Experiment:
    """Plan one target, and fill in its row's counts. A stray class of a few patients does not cost the whole target."""
    own = target_settings(reader, settings, target)
    cohort = training_cohort(reader, own)
    task = TASKS[cohort.task]
    row |= cohort_cells(task, cohort)

    fewest = max(FEWEST_CASES, settings.split.folds)
    rare = task.outcome.too_rare(cohort, fewest)
    if rare:
        if len(cohort.classes) - len(rare) < 2:
            raise UsageError(f"Too few cases: under {fewest} patients have {listing(rare)}.")
        own = target_settings(reader, settings, target, also_ignored=rare)
        cohort = training_cohort(reader, own)
        row |= cohort_cells(task, cohort) | {"note": f"Left out, with under {fewest} patients each: {listing(rare)}."}
    if (settings.evidence.sensitivity or settings.evidence.specificity) and not own.evidence.positive:
        row["note"] = f"{row.get('note', '')} No --positive is for it, so it has no operating point.".strip()
    (experiment,) = plan_experiments(features, {name: own}, cohort, heading=f"Cohort for {target}")
    return experiment


def _warn_once(cells: Mapping[str, Row], planned: Mapping[str, Experiment]) -> None:
    """Give each warning once, with its targets unless it concerns them all."""
    targets_of = defaultdict(list)
    for target, row in cells.items():
        warnings = planned[target].warnings if target in planned else ()
        for warning in filter(None, (row.get("note"), *warnings)):
            targets_of[warning].append(target)
    for warning, targets in targets_of.items():
        concerns_all = len(targets) > 1 and set(targets) >= planned.keys()
        warn(warning if concerns_all else f"{listing(targets)}: {warning}")
