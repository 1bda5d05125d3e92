"""The bags that a saved model is asked about: every slide, with its patient and truth where those are known."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from wsi_pipeline.stages.cohort.identifiers import match_slides, tcga_patient
from wsi_pipeline.stages.cohort.labels import read_cohort
from wsi_pipeline.stages.cohort.samples import Cohort, Level, Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import read_table
from wsi_pipeline.stages.common.task import Task


@dataclass(frozen=True)
class TrainedOn:
    """How a model's training cohort was read."""

    task: Task
    labels: LabelSettings
    level: Level
    classes: tuple[str, ...]


def new_cohort(
    trained: TrainedOn, given: LabelSettings, slides: list[str], task_for: Callable[[LabelSettings], Task]
) -> Cohort:
    """`task_for` tells which task some label settings describe, which must be the model's."""
    labels = _label_settings(given, trained.labels, trained.level)
    cohort = Cohort(trained.task.name, trained.level, (), patients_known=False)
    patients = {slide: patient for slide in slides if (patient := tcga_patient(slide))}
    owners: dict[str, str] = {}
    if labels.file:
        slide_column, patient_column = labels.slide_column or "slide_id", labels.patient_column or "case_id"
        outcome = labels.target or (labels.time or "").split(",")[0]
        table = read_table(labels.file, [slide_column, patient_column, outcome])
        names_patients = table.has(slide_column) and table.has(patient_column)
        if names_patients:
            owners = dict(zip(table.column(slide_column), table.column(patient_column), strict=True))
            matched = match_slides(owners, slides, str(labels.file))
            patients = {slide: owners[name] for name, slide in matched.items() if owners[name]} | patients
        if table.has(outcome) or not names_patients or given.target or given.time:
            if (task := task_for(labels)) is not trained.task:
                raise UsageError(f"The model does {trained.task.name}, but these label flags describe {task.name}.")
            cohort = _in_model_terms(read_cohort(task, labels, slides), trained.classes)
        else:
            cohort = replace(cohort, warnings=(f"{labels.file} has no column {outcome!r}, so nothing is scored.",))

    covered = {slide for sample in cohort.samples for slide in sample.slides}
    known = bool(patients) or cohort.patients_known
    if cohort.level == "patient" and not known:
        note = (
            "The model takes patients' bags, but no patients are known: each slide is its own. --labels can name them."
        )
        cohort = replace(cohort, level="slide", warnings=(*cohort.warnings, note))
    bags = defaultdict(list)
    for slide in sorted(set(slides) - covered):
        bags[patients.get(slide, slide) if cohort.level == "patient" else slide].append(slide)
    samples = {sample.id: sample for sample in cohort.samples}
    for name, members in bags.items():
        sample = samples.get(name) or Sample(name, (), patients.get(members[0], name))
        samples[name] = replace(sample, slides=tuple(sorted([*sample.slides, *members])))
    listed = tuple((name, patient) for name, patient in owners.items() if name and patient)
    return replace(cohort, samples=tuple(samples[n] for n in sorted(samples)), patients_known=known, listed=listed)


def any_cohort(labels: LabelSettings, slides: list[str], task_for: Callable[[LabelSettings], Task]) -> Cohort:
    """Return every slide's bag where there is no model. A table may add outcomes, sites or both."""
    if not labels.file:
        if labels.level == "patient" or labels.target or labels.time or labels.site_column:
            raise UsageError("Patients, outcomes and sites come from a table. Give it with --labels.")
        samples = tuple(Sample(slide, (slide,), tcga_patient(slide) or slide) for slide in sorted(slides))
        return Cohort("", "slide", samples, patients_known=False)
    outcome = bool(labels.target or labels.time)
    read = labels if outcome else labels.model_copy(update={"target": labels.site_column})
    read = read.model_copy(update={"level": labels.level or "slide"})
    first = read_cohort(task := task_for(read), read, slides)
    cohort = new_cohort(TrainedOn(task, read, first.level, first.classes), read, slides, task_for)
    return cohort if outcome else replace(cohort, task="", classes=())


def _label_settings(given: LabelSettings, trained: LabelSettings, level: str) -> LabelSettings:
    """Read the model's outcome columns unless others are named. Other columns belong to the new table."""
    outcome = ("target", "task", "time", "event", "censored", "order", "ignore")
    inherited = {name: getattr(trained, name) for name in outcome if not getattr(given, name)}
    if given.event or given.censored:
        inherited = {name: value for name, value in inherited.items() if name not in ("event", "censored")}
    return given.model_copy(update=inherited | {"level": level})


def _in_model_terms(cohort: Cohort, classes: tuple[str, ...]) -> Cohort:
    spelling = {name.casefold(): name for name in classes}
    if unknown := [name for name in cohort.classes if name.casefold() not in spelling]:
        raise UsageError(
            f"The table has classes that the model never saw: {listing(unknown)}. It knows "
            f"{listing(list(classes))}. Rename them, or empty those cells."
        )
    samples = tuple(replace(each, label=each.label and spelling[each.label.casefold()]) for each in cohort.samples)
    return replace(cohort, samples=samples, classes=classes)
