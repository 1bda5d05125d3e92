"""The cohort that a saved model is asked about: every slide, with its patient and outcome where those are known.

The new tables are read as the training tables were, unless the call says otherwise.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from wsi_pipeline.stages.cohort.columns import time_columns
from wsi_pipeline.stages.cohort.covariates import apply_covariates
from wsi_pipeline.stages.cohort.identifiers import barcode_patient
from wsi_pipeline.stages.cohort.joining import SlideValues
from wsi_pipeline.stages.cohort.patients import patients_in_names
from wsi_pipeline.stages.cohort.reader import CohortReader, Context
from wsi_pipeline.stages.cohort.samples import Cohort, Covariate, Level, Notes, Sample
from wsi_pipeline.stages.cohort.selection import condition_columns
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.cohort.spelling import value_key
from wsi_pipeline.stages.cohort.tcga import is_normal_tissue
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables.cells import header_key
from wsi_pipeline.stages.common.task import Task

TaskFinder = Callable[[LabelSettings], Task]
"""Tells which task some label settings describe."""


@dataclass(frozen=True)
class TrainedOn:
    """How a model's training cohort was read. `covariates` are left empty by a use that needs none."""

    task: Task
    labels: LabelSettings
    level: Level
    classes: tuple[str, ...]
    covariates: tuple[Covariate, ...] = ()


def cohort_for_model(
    trained: TrainedOn, given: LabelSettings, slides: Collection[str], task_for: TaskFinder, context: Context
) -> Cohort:
    """Return the bags that a model makes of these slides. `given` are the call's own label settings."""
    if given.level not in (None, trained.level):
        raise UsageError(
            f"--level {given.level}: the model was trained and calibrated on a bag for each {trained.level}. "
            "Leave --level out, or train a model at that level."
        )
    labels = _as_in_training(given, trained, slides)
    if task_for(labels) is not trained.task:
        raise UsageError(f"The model does {trained.task.name}, but these label flags describe {task_for(labels).name}.")
    reader = CohortReader(labels, slides, context)
    notes = reader.new_notes()
    outcome = {}
    if given.names_outcome or _has_outcome(reader, notes):
        outcome = trained.task.outcome.read_outcome(reader.tables, labels, notes)
    reader.check_flags(given)
    if outcome and labels.recode != given.recode:
        notes.warnings.append(f"The outcome is recoded as in training: {listing(labels.recode)}")
    _warn_of_other_selection(reader, trained.labels, notes)

    same_ids = _has_same_patient_ids(reader, given, trained.labels, notes)
    return replace(_bags_for_model(reader, trained, outcome, notes), same_patient_ids=same_ids)


def held_out_cohort(reader: CohortReader, task: Task, labels: LabelSettings, training: Cohort) -> Cohort:
    """Return the bags of one of `CohortReader.held_out`, as the model of the `training` cohort will take them."""
    trained = TrainedOn(task, labels, training.level, training.classes, training.covariates)
    notes = reader.new_notes()
    cohort = _bags_for_model(reader, trained, task.outcome.read_outcome(reader.tables, labels, notes), notes)
    if not any(map(task.outcome.is_labelled, cohort.samples)):
        return replace(cohort, warnings=(*cohort.warnings, "No slide has a label, so nothing is scored."))
    return cohort


def _bags_for_model(
    reader: CohortReader, trained: TrainedOn, outcome: Mapping[str, SlideValues], notes: Notes
) -> Cohort:
    cohort = _all_bags(reader, trained.task, outcome, trained.level, notes)
    samples = apply_covariates(
        reader.tables, trained.covariates, _in_model_terms(cohort.samples, trained.classes), notes
    )
    return replace(
        cohort,
        samples=tuple(samples),
        classes=trained.classes,
        covariates=trained.covariates,
        warnings=tuple(notes.warnings),
    )


def cohort_without_model(
    labels: LabelSettings, slides: Collection[str], task_for: TaskFinder, context: Context
) -> Cohort:
    """Return a bag for every slide, or for every patient. Tables may add outcomes and sites."""
    reader = CohortReader(labels, slides, context)
    notes = reader.new_notes()
    task = task_for(labels) if labels.names_outcome else None
    outcome = task.outcome.read_outcome(reader.tables, labels, notes) if task else {}
    reader.check_flags(labels)
    cohort = _all_bags(reader, task, outcome, reader.level(labels.level, "slide", reader.slides), notes)
    classes = sorted({sample.label for sample in cohort.samples if sample.label is not None})
    return replace(cohort, classes=tuple(task.outcome.in_order(classes, labels)) if task else ())


def _all_bags(
    reader: CohortReader, task: Task | None, outcome: Mapping[str, SlideValues], level: Level, notes: Notes
) -> Cohort:
    labelled = reader.labelled_slides(outcome, notes)
    reader.patients.check(labelled, notes)
    slides = reader.slides
    if level == "patient":
        unlabelled = sorted(set(slides) - set(labelled))
        reader.patients.refuse_evident(unlabelled)
        if unknown := [slide for slide in unlabelled if slide not in reader.patients.of_slide]:
            notes.warnings.append(
                f"A bag is all of a patient's slides, but no patient is known for {len(unknown)}, so each is a bag of "
                f"its own: {listing(unknown)}. --labels or --patient-pattern can name them."
            )
        level = reader.level(None, level, slides)
    if level == "patient":
        slides = _slides_for_patients_bags(reader, labelled, notes)
    samples = reader.samples(task, outcome, slides, labelled, level, notes)
    cohort = reader.cohort(task.name if task else "", level, samples, outcome, labelled, notes)
    return replace(cohort, listed=reader.listed)


def _slides_for_patients_bags(reader: CohortReader, labelled: Sequence[str], notes: Notes) -> list[str]:
    """Keep out of a patient's bag what training would: normal tissue, and unlabelled slides beside labelled ones."""
    patient_of = reader.patients.of_slide
    scored = {patient_of.get(slide, slide) for slide in labelled}
    unlabelled = set(reader.slides) - set(labelled)
    normal = set(filter(is_normal_tissue, unlabelled))
    beside = {slide for slide in unlabelled - normal if patient_of.get(slide, slide) in scored}
    noted = notes.slides_left_out()
    notes.leave_out(normal - noted, "as normal tissue")
    notes.leave_out(beside - noted, "for having no label, where their patient's other slides have one")
    kept = [slide for slide in reader.slides if slide not in normal and slide not in beside]
    if not kept:
        raise UsageError(
            "Every slide is normal tissue by its TCGA barcode. To use them, label each in a table of slides."
        )
    return kept


def _as_in_training(given: LabelSettings, trained: TrainedOn, slides: Collection[str]) -> LabelSettings:
    """Complete a call's settings from the model's. Which rows and sites count belongs to each table."""
    own = trained.labels
    names = ("target", "task", "time", "order", "slide_column", "patient_column")
    values = {name: getattr(given, name) or getattr(own, name) for name in names}
    if not given.event and not given.censored:
        values |= {"event": own.event, "censored": own.censored}
    column = given.target or given.event or given.censored
    if column is None or header_key(column) == header_key(own.target or own.event or own.censored or ""):
        renamed = {value_key(old) for old, _ in given.renamings}  # Another column may use the same codes otherwise.
        kept = [text for text, (old, _) in zip(own.recode, own.renamings, strict=True) if value_key(old) not in renamed]
        values["recode"] = (*given.recode, *kept)
    values["ignore"] = (*given.ignore, *own.ignore)
    if not given.patient_pattern and own.patient_pattern and patients_in_names(slides, own.patient_pattern):
        values["patient_pattern"] = own.patient_pattern
    values["covariates"] = tuple(covariate.name for covariate in trained.covariates)
    return given.model_copy(update=values)


def _has_outcome(reader: CohortReader, notes: Notes) -> bool:
    labels = reader.labels
    names = [labels.target or labels.event or labels.censored or ""]
    if labels.time:
        names += time_columns(reader.tables, labels.time)
    lacking = [name for name in names if not reader.tables.has(name)]
    if lacking and labels.file:
        notes.warnings.append(f"The table has no column '{lacking[0]}', so nothing is scored.")
    return not lacking


def _warn_of_other_selection(reader: CohortReader, trained: LabelSettings, notes: Notes) -> None:
    """Only the user knows whether training's --where chose a cohort, or the kind of slide that the model is for."""
    chosen = set(map(header_key, condition_columns(reader.labels.where)))
    for name in dict.fromkeys(condition_columns(trained.where)):
        if header_key(name) not in chosen and reader.tables.has(name):
            notes.warnings.append(f"Training chose its rows by '{name}', and here all are used. --where chooses them.")


def _has_same_patient_ids(reader: CohortReader, given: LabelSettings, trained: LabelSettings, notes: Notes) -> bool:
    """Tell whether the patients were named as in training. A specimen's number says nothing of a record number."""
    used = reader.patients.columns
    expected = set(map(header_key, trained.patient_column))
    if given.patient_column or not used or not expected or expected & set(map(header_key, used)):
        return True
    if all(barcode_patient(slide) for slide in reader.slides):
        return True
    notes.warnings.append(
        f"Training's patients were in the column '{trained.patient_column[0]}', and these are in '{used[0]}', so "
        f"they may not be recognised. If the ids are of one kind, say so with --patient-column '{used[0]}'."
    )
    return False


def _in_model_terms(samples: Sequence[Sample], classes: Sequence[str]) -> list[Sample]:
    spelling = {value_key(name): name for name in classes}
    if unknown := sorted({s.label for s in samples if s.label is not None and value_key(s.label) not in spelling}):
        raise UsageError(
            f"The table has classes that the model never saw: {listing(unknown)}. It knows {listing(classes)}. "
            "Rename them with --recode OLD=NEW, or leave them unscored with --ignore."
        )
    return [replace(sample, label=sample.label and spelling[value_key(sample.label)]) for sample in samples]
