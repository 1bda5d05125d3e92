"""`compare --by`: a comparison inside each of several cohorts, and one table of them all."""

from collections.abc import Mapping
from pathlib import Path

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.records import Features
from wsi_pipeline.models.run_records import Account, CohortsRecord, RunRecord
from wsi_pipeline.models.run_step import RunStep, account_of
from wsi_pipeline.models.runs import Run, run_of
from wsi_pipeline.models.training.comparison import FeatureSets, plan_members, train_comparison
from wsi_pipeline.models.training.experiment import read_tables
from wsi_pipeline.models.training.running import Summary, Training
from wsi_pipeline.runner.console import say, warn
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import checked_name
from wsi_pipeline.runner.job import Job
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.settings.config import changed
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.cohort.columns import read_groups
from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.common.user_code import folder_safe
from wsi_pipeline.stages.evaluate.paper_table import paper_cells, paper_files


class CohortsStep(RunStep):
    """Writes the table of models by cohorts, and all of the comparisons' rows in one comparison.csv."""

    def fill(self, partial: Path, comparisons: Mapping[str, Run], features: Features, account: Account) -> RunRecord:
        task = next(iter(comparisons.values())).task
        rows = [{"cohort": cohort} | row for cohort, run in comparisons.items() for row in run.record.table]
        cells = paper_cells(rows, task.scoring.headline)
        for name, text in (paper_files(cells) | {"comparison.csv": write_csv(rows)}).items():
            write_atomic(partial / name, text)
        members = {run.name: run.record.key for run in comparisons.values()}
        return self.record(CohortsRecord, account, task=task.name, features=features, members=members, cells=cells)


def train_by_cohort(job: Job, name: str, settings: Settings, sets: FeatureSets) -> list[Training]:
    """Return each cohort's training, after one that holds only their table. Every cohort is checked first."""
    assert settings.compare.by
    features = next(iter(sets.values()))
    planned = {}
    for cohort in _cohorts(settings.compare.by, settings, features):
        say(f"{settings.compare.by} = {cohort}")
        own_name = checked_name(f"{name}-{folder_safe(cohort)}", "--by")
        where = (*settings.labels.where, f"{settings.compare.by}={cohort}")
        own = changed(settings, {"name": own_name, "labels.where": where}, "--by")
        try:
            planned[cohort] = (own_name, own, plan_members(own, sets))
        except UsageError as error:
            raise UsageError(f"{cohort}: {error} --where '{settings.compare.by}!={cohort}' leaves it out.") from error
    trainings = {cohort: train_comparison(job, *plan, sets) for cohort, plan in planned.items()}

    comparisons = {cohort: training.summary.run for cohort, training in trainings.items() if training.summary}
    if not comparisons:
        return list(trainings.values())
    key = digest("cohorts", [(cohort, run.name, run.key) for cohort, run in comparisons.items()])
    slides = sorted({slide for _, _, experiments in planned.values() for slide in experiments[0].stamps})
    account = account_of(features, Cohort("", "slide", ()), ())
    stored = ensure(CohortsStep(job.folder, name, key), comparisons, features.describe(slides), account)
    return [Training(summary=Summary(run_of(job.folder, stored), account)), *trainings.values()]


def _cohorts(by: str, settings: Settings, features: FeatureSet) -> list[str]:
    """Return the values that the slides have in the column."""
    reader = read_tables(features, settings)
    column = reader.tables.column(by, "--by")
    of_slide = column.by_slide(read_groups(column)).values
    if not of_slide:
        raise UsageError(f"--by {by}: no slide has a value in that column. Check its name.")
    if in_none := [slide for slide in reader.slides if slide not in of_slide]:
        warn(f"{len(in_none)} slides have no value in '{by}', and are in no cohort: {listing(in_none)}")
    cohorts = sorted(set(of_slide.values()))
    if len({folder_safe(cohort).casefold() for cohort in cohorts}) < len(cohorts):
        raise UsageError(f"--by {by}: two of its values differ only in letter case or punctuation. Rename one of them.")
    return cohorts
