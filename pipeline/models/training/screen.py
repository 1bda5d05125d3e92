"""A screen: a run for each of several targets, each on the patients who have it, and one table of them all."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.records import Features
from wsi_pipeline.models.cohorts import split_settings, target_settings, training_cohort
from wsi_pipeline.models.run_records import Account, RunRecord, ScreenRecord
from wsi_pipeline.models.run_step import RunStep, account_of
from wsi_pipeline.models.runs import run_of
from wsi_pipeline.models.training.experiment import Experiment, plan_experiments, read_tables
from wsi_pipeline.models.training.joint import JointTarget, check_joint, joint_protocol
from wsi_pipeline.models.training.running import Summary, Training, train_all
from wsi_pipeline.runner.console import say, warn
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import checked_name
from wsi_pipeline.runner.job import Job
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.cohort.reader import CohortReader, describe_cohort
from wsi_pipeline.stages.cohort.samples import Cohort, Notes
from wsi_pipeline.stages.cohort.splits.folds import check_own_part, make_splits
from wsi_pipeline.stages.cohort.splits.joint import JointCohort, Target
from wsi_pipeline.stages.cohort.targets import with_named_targets
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.common.user_code import folder_safe
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.screening import FEWEST_CASES, cohort_cells, score_cells, screen_rows
from wsi_pipeline.stages.tasks.catalogue import OF_A_TARGET, TASKS


class ScreenStep(RunStep):
    """Writes screen.csv."""

    def fill(self, partial: Path, rows: list[Row], task: str, features: Features, account: Account) -> RunRecord:
        write_atomic(partial / "screen.csv", write_csv(rows))
        return self.record(ScreenRecord, account, task=task, features=features, table=rows)


class _Target(NamedTuple):
    """A target that can be trained on, with the name of its run."""

    run: str
    settings: Settings
    cohort: Cohort


def with_targets(settings: Settings) -> Settings:
    """Name the columns that `--target` means, and refuse what `--joint` cannot do. One target is trained as ever."""
    tasks = [task.name for task in OF_A_TARGET]
    labels = with_named_targets(settings.labels, tasks, settings.split.fold_column)
    if not labels.screen and settings.train.joint:
        settings = settings.model_copy(update={"train": settings.train.model_copy(update={"joint": False})})
    if settings.train.joint:
        check_joint(settings)
    return settings.model_copy(update={"labels": labels})


def train_screen(job: Job, name: str, settings: Settings, features: FeatureSet) -> Training:
    """Train every target that can be. What is wrong with one target stops no other."""
    reader = read_tables(features, settings)
    say(f"Features: {features.name}")
    cells = {target: Row() for target in settings.labels.screen}
    targets = {}
    for target, row in cells.items():
        with _noting_a_refusal(row):
            run_name = checked_name(f"{name}-{folder_safe(target)}", "--target")
            targets[target] = _read_target(run_name, target, settings, reader, row)
    _say_which_are_measurements(settings, targets)
    if settings.train.joint:
        planned = _plan_jointly(name, targets, features, reader, cells)
    else:
        planned = _plan_apart(targets, features, cells)
    _warn_once(cells, planned)
    if not planned:
        raise UsageError("None of the targets can be trained on. The warnings above say why.")

    training = train_all(job, list(planned.values()), features)
    for target, experiment in planned.items():
        if trained := training.runs.get(experiment.name):
            cells[target] |= score_cells(experiment.task, trained.run.scores().model_dump()) | {"run": experiment.name}
        else:
            cells[target]["note"] = "Its training failed."
    rows = screen_rows(cells)
    key = digest("screen", rows, [trained.run.key for trained in training.runs.values()])
    slides = sorted({slide for experiment in planned.values() for slide in experiment.stamps})
    task = next(iter(planned.values())).task
    account = account_of(features, Cohort(task.name, "slide", ()), ())
    stored = ensure(ScreenStep(job.folder, name, key), rows, task.name, features.describe(slides), account)
    training.summary = Summary(run_of(job.folder, stored), account)
    return training


@contextmanager
def _noting_a_refusal(row: Row) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        row["note"] = f"Not tested. {error}"


def _read_target(run: str, target: str, settings: Settings, reader: CohortReader, row: Row) -> _Target:
    """Read one target, and fill in its row's counts. A stray class of a few patients does not cost the whole target."""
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
    task.outcome.check_cohort(cohort)
    return _Target(run, own, cohort)


def _say_which_are_measurements(settings: Settings, targets: Mapping[str, _Target]) -> None:
    """Name the targets whose task was taken from their values."""
    given = settings.labels
    found = [name for name, own in targets.items() if own.settings.labels.task != given.for_target(name).task]
    if found:
        warn(
            f"{listing(found)}: read as a measurement. If each number is a class, give --target COLUMN:classification."
        )


def _plan_apart(
    targets: Mapping[str, _Target], features: FeatureSet, cells: Mapping[str, Row]
) -> dict[str, Experiment]:
    planned = {}
    for target, (run, settings, cohort) in targets.items():
        with _noting_a_refusal(cells[target]):
            (planned[target],) = plan_experiments(features, {run: settings}, cohort, heading=f"Cohort for {target}")
    return planned


def _plan_jointly(
    name: str, targets: Mapping[str, _Target], features: FeatureSet, reader: CohortReader, cells: Mapping[str, Row]
) -> dict[str, Experiment]:
    """Draw one set of folds for all targets. If they do not suit one, the others are planned without it."""
    if not targets:
        return {}
    named = {target: Target(TASKS[own.cohort.task], own.cohort) for target, own in targets.items()}
    joint = JointCohort.of(named, tie=lambda samples: reader.tied(samples, Notes()))
    reader.patients.check(joint.cohort.slides, Notes())  # One person's slides may have different targets.
    first = next(iter(targets.values()))
    labels = first.settings.labels.model_copy(update={"patient_column": first.cohort.patient_columns})
    train = first.settings.train
    splits, warnings = make_splits(joint.task, joint.cohort, split_settings(first.settings), train.seed, labels)

    folds = {}
    for number, target in enumerate(joint.names):
        own_splits = [joint.own_split(number, split) for split in splits]
        with _noting_a_refusal(cells[target]):
            folds[target] = (own_splits, [*warnings, *check_own_part(*named[target], own_splits)])
    if len(folds) < len(targets):
        suited = {target: own for target, own in targets.items() if target in folds}
        return _plan_jointly(name, suited, features, reader, cells)

    say(f"Jointly: {describe_cohort(joint.task, joint.cohort)}")
    train = joint_protocol(first.settings, typical_tiles=int(median(map(features.tiles, joint.cohort.slides))))
    planned = {}
    for target, (run, settings, cohort) in targets.items():
        models = {run: settings.model_copy(update={"train": train})}
        (alone,) = plan_experiments(features, models, cohort, f"Cohort for {target}", folds[target])
        planned[target] = JointTarget.of(alone, joint, target, splits, name, features) if train.joint else alone
    return planned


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
