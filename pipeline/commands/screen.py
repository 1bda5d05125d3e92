"""A screen: one training for each of several targets, each on the patients who have it."""

from collections.abc import Sequence

from wsi_pipeline.commands.result import Result, announce
from wsi_pipeline.commands.training import raise_failures, train_all
from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.models.cohorts import training_cohort
from wsi_pipeline.models.run_step import account_of
from wsi_pipeline.models.runs import run_of
from wsi_pipeline.models.training.experiment import Experiment, plan_experiments, read_tables
from wsi_pipeline.models.training.screen import ScreenStep
from wsi_pipeline.reports.report import ensure_report
from wsi_pipeline.runner.console import say, warn
from wsi_pipeline.runner.folder import checked_name
from wsi_pipeline.runner.job import Job
from wsi_pipeline.runner.records import digest
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.cohort.reader import CohortReader
from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.user_code import folder_safe
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.screening import FEWEST_CASES, cohort_cells, score_cells, screen_rows
from wsi_pipeline.stages.tasks.catalogue import task_for


def check_screen(settings: Settings) -> None:
    targets = settings.labels.screen
    if len({folder_safe(target).casefold() for target in targets}) < len(targets):
        raise UsageError("Two --target columns differ only in letter case or punctuation. Rename one of them.")


def screen(
    job: Job, result: Result, name: str, settings: Settings, features: FeatureSet, states: Sequence[SlideState]
) -> None:
    check_screen(settings)
    reader = read_tables(features, settings)
    cells, planned = {target: Row() for target in settings.labels.screen}, dict[str, Experiment]()
    task = task_for(settings.labels.model_copy(update={"target": settings.labels.screen[0]}))
    for target, row in cells.items():
        say(f"Target: {target}")
        try:
            planned[target] = _plan(
                checked_name(f"{name}-{folder_safe(target)}", "--target"), target, settings, features, reader, row
            )
        except UsageError as error:
            row["note"] = f"Not tested. {error}"
            warn(f"{target}: {row['note']}")
    if not planned:
        raise UsageError("None of the targets can be trained on. The warnings above say why.")
    trained, failures = train_all(job, list(planned.values()), features, states)
    for target, experiment in planned.items():
        found = trained.get(experiment.name)
        cells[target] |= (
            score_cells(task, found.run.predictions) | {"run": experiment.name}
            if found
            else {"note": "Its training failed."}
        )
    rows, slides = screen_rows(cells), list(features.stores)
    step = ScreenStep(job.folder, name, digest("screen", rows, [each.run.key for each in trained.values()]))
    account = account_of(slides, states, Cohort(task.name, "slide", ()), ())
    run = run_of(job.folder, ensure(step, rows, task.name, features.describe(slides), account))
    ensure_report(run, account)
    announce(result, run, [each.run for each in trained.values()])
    raise_failures(failures)


def _plan(
    name: str, target: str, settings: Settings, features: FeatureSet, reader: CohortReader, row: Row
) -> Experiment:
    """Fill in the row's counts on the way. A stray class of a few patients does not cost the whole target."""

    def cohort_with(**labels: object) -> tuple[Settings, Cohort]:
        own = settings.model_copy(
            update={"labels": settings.labels.model_copy(update={"target": target, "screen": (), **labels})}
        )
        return own, training_cohort(reader, own)

    own, cohort = cohort_with()
    task, fewest = task_for(own.labels), max(FEWEST_CASES, settings.split.folds)
    row |= cohort_cells(task, cohort)
    if rare := task.outcome.too_rare(cohort, fewest):
        if len(cohort.classes) - len(rare) < 2:
            raise UsageError(f"Too few cases: under {fewest} patients have {listing(rare)}.")
        own, cohort = cohort_with(ignore=(*settings.labels.ignore, *rare))
        row |= cohort_cells(task, cohort) | {"note": f"Left out, with under {fewest} patients each: {listing(rare)}."}
        warn(f"{target}: {row['note']}")
    return plan_experiments(features, {name: own}, cohort)[0]
