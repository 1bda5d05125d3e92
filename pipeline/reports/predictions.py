"""A run's predictions as the report and the viewer show them. Both take their mistakes from here, so they agree."""

from typing import NamedTuple

from wsi_pipeline.models.prediction.overlap import PROVEN
from wsi_pipeline.models.run_records import Flow, TrainingRecord
from wsi_pipeline.models.runs import ComparisonRun, ScoredRun
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.task.presenting import Mistake
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.results import prediction_rows


class Prediction(NamedTuple):
    """A row of predictions.csv, with the id of its bag."""

    bag: str
    row: Row
    is_mistake: bool

    @property
    def is_unfamiliar(self) -> bool:
        return bool(self.row.get("unfamiliar"))


def list_predictions(run: ScoredRun) -> list[Prediction]:
    """Return a run's predictions, in order of id and then of fold. Those of held-out cohorts come last."""
    mistaken = set()
    for mistake in list_mistakes(run):
        fold = None if mistake.part.fold is None else mistake.part.name
        mistaken.add((mistake.part.samples[mistake.row].id, fold))
    id_column = "slide_id" if run.predictions.level == "slide" else "case_id"
    rows = prediction_rows(run.task, run.predictions)
    for cohort, predictions in run.held_out.items():
        rows += [row | {"held_out": cohort} for row in prediction_rows(run.task, predictions)]
    return [
        Prediction(bag=row[id_column], row=row, is_mistake=(row[id_column], row["fold"]) in mistaken) for row in rows
    ]


def list_mistakes(run: ScoredRun) -> list[Mistake]:
    """Return the scored predictions that the task's rule calls mistakes, the worst first."""
    mistakes: list[Mistake] = []
    for part in run.all_parts:
        mistakes += run.task.presenting.mistakes(part, run.predictions.classes)
    return sorted(mistakes, key=lambda mistake: -mistake.size)


def slides_left_out(flow: Flow) -> dict[str, list[str]]:
    """Return the slides that a run was given and did not use, by the reason, in the order of the pipeline's steps."""
    by_reason = {"failed": list(flow.failed), "with no tissue": flow.no_tissue, "not extracted": flow.unfinished}
    for reason, slides in flow.left_out.items():
        by_reason[f"left out {reason}"] = slides
    for cohort, slides in flow.held_out.items():
        by_reason[f"held out as {cohort}"] = slides
    with_a_reason = {slide for slides in flow.left_out.values() for slide in slides}
    by_reason["excluded"] = [slide for slide in flow.excluded if slide not in with_a_reason]
    by_reason["unlabelled"] = flow.unlabelled
    return {reason: slides for reason, slides in by_reason.items() if slides}


def mistake_rule(run: ScoredRun) -> str:
    """Tell a reader which of a run's predictions count as mistakes."""
    rule = run.task.presenting.mistake_rule
    if any(any(part.columns.get("seen_in_training", ())) for part in run.all_parts):
        return f"{rule} Patients who were seen in training do not count."
    return rule


def describe_target(run: ScoredRun | ComparisonRun) -> str:
    """Say what a run predicts, to follow "predicts"."""
    return run.task.presenting.describe_target(LabelSettings(**run.record.settings["labels"]), run.record.classes)


def held_out_warnings(run: ScoredRun) -> list[str]:
    """Return what weakens the scores of a training's held-out cohorts."""
    warnings = []
    for name, cohort in run.record.held_out.items() if isinstance(run.record, TrainingRecord) else ():
        notes = list(cohort.notes)
        if cohort.unseen != PROVEN:
            notes.append(f"The scores are on {cohort.unseen}.")
        if unfamiliar := sum(cohort.part.columns["unfamiliar"]):
            notes.append(f"{unfamiliar} of {len(cohort.part.samples)} are unfamiliar: unlike the training cohort.")
        warnings += [f"Held-out {name}: {note}" for note in notes]
    return warnings
