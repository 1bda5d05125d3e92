"""Reading label tables as training and `predict` do, with no features and no model."""

from pathlib import Path

from wsi_pipeline.stages.cohort.new_slides import TrainedOn, cohort_for_model
from wsi_pipeline.stages.cohort.reader import CohortReader, Context, describe_cohort
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.tasks.catalogue import TASKS, task_for


def written(text, stem="t"):
    """Write tables in the current folder. Their lines are separated by |, and the tables by ||."""
    paths = []
    for number, table in enumerate(text.split("||")):
        paths.append(Path(f"{stem}{number or ''}.csv"))
        paths[-1].write_text(table.replace("|", "\n"), encoding="utf-8")
    return paths


def read_cohort(labels, slides, contents=None, **context):
    task = task_for(labels)
    reader = CohortReader(labels, list(slides), Context(find_duplicates=lambda _: contents or {}, **context))
    reader.check_flags(labels)
    return reader.training_cohort(task)


def read(text, slides="abcd", fold_column=None, contents=None, **settings):
    """Read a training cohort, whose target is y unless it is of survival."""
    outcome = {} if "time" in settings else {"target": "y"}
    labels = LabelSettings(file=written(text), **outcome | settings)
    return read_cohort(labels, slides, fold_column=fold_column, contents=contents)


def read_new(cohort, trained_with, text, slides, **settings):
    """Read new slides for a model of `cohort`, which was read with the settings `trained_with`."""
    outcome = {} if "time" in trained_with else {"target": "y"}
    labels = LabelSettings(**outcome | trained_with | {"patient_column": cohort.patient_columns}).for_sharing()
    trained = TrainedOn(TASKS[cohort.task], labels, cohort.level, cohort.classes, cohort.covariates)
    given = LabelSettings(file=written(text, "new") if text else (), **settings)
    return cohort_for_model(trained, given, list(slides), task_for, Context())


def described(cohort):
    return describe_cohort(TASKS[cohort.task], cohort)


def field(cohort, name):
    return {sample.id: getattr(sample, name) for sample in cohort.samples}


def said(cohort):
    return "\n".join(cohort.notices())
