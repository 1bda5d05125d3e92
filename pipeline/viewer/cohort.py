"""The cohort page's table."""

import threading
import time
from statistics import median

from wsi_pipeline.features.records import Tissue
from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.reports.pages.contact_sheet import LITTLE_TISSUE
from wsi_pipeline.runner.records import Json
from wsi_pipeline.stages.cohort.identifiers import tcga_patient
from wsi_pipeline.stages.evaluate.results import prediction_rows
from wsi_pipeline.viewer.results import Selection
from wsi_pipeline.viewer.slide import SlideResults

REST = 5  # During a job, the folder is left alone for this many times as long as it took to read.
FINISHED_AS = {"segment": "tissue found", "tile": "tiled"}


class Cohorts:
    """Keeps the latest table, since reading 10,000 slides' records takes seconds."""

    def __init__(self) -> None:
        self._lock, self._stale_at = threading.Lock(), 0.0
        self._latest: tuple[Selection, Json] | None = None

    def table(self, selection: Selection, job_running: bool) -> Json:
        with self._lock:
            began = time.monotonic()
            due = job_running and not selection.run and began > self._stale_at
            if not self._latest or self._latest[0] is not selection or due:
                self._latest = selection, {"run": selection.run and _about(selection.run), "slides": _rows(selection)}
                self._stale_at = began + (1 + REST) * (time.monotonic() - began)
            return self._latest[1]


def _rows(selection: Selection) -> list[Json]:
    calls, rows = _calls(selection.run) if selection.run else {}, []
    for name in selection.ids:
        row = _slide_row(selection.slide(name))
        if name in selection.bags:
            sample = selection.bags[name][1]
            row |= calls[sample.id] | ({"patient": sample.patient} if sample.patient != name else {})
        elif selection.run and row["status"] == "done":
            row["status"] = "excluded" if name in selection.run.record.flow.excluded else "not predicted"
        rows.append(row)
    for measure in ("area", "tiles"):
        usual = median([row[measure] for row in rows if row[measure]] or [0])
        for row in rows:
            if row[measure] and row[measure] < LITTLE_TISSUE * usual and (measure == "area" or not row["area"]):
                row["warnings"].append("far less tissue than most of the cohort")
    return rows


def _slide_row(slide: SlideResults) -> Json:
    state, status = slide.state, slide.state.status.replace("_", " ")
    if status == "done" and slide.steps:
        status = FINISHED_AS.get(slide.steps.plan.until, status)
    lost = state.status in ("failed", "no_tissue")
    return {
        "id": slide.id,
        "patient": tcga_patient(slide.id),
        "version": slide.version,
        "status": status,
        "progress": "" if lost else state.message,
        "warnings": [state.message] * lost + (state.warnings or (slide.scan.warnings if slide.scan else [])),
        "tiles": state.tiles,
        "area": slide.scan.tissue_mm2 if isinstance(slide.scan, Tissue) else None,
    }


def _calls(run: ScoredRun) -> dict[str, Json]:
    """Return what was predicted for each bag, by the first fold that held it out. What was not measured is None."""
    task, predictions, calls = run.task, run.predictions, dict[str, Json]()
    mistakes = {
        (None if part.fold is None else part.name, part.samples[mistake.row].id)
        for part in predictions.parts
        for mistake in task.presenting.plain_mistakes(part, predictions.classes)
    }
    for row in reversed(prediction_rows(task, predictions)):
        bag = row["slide_id" if predictions.level == "slide" else "case_id"]
        calls[bag] = task.presenting.call(row, predictions)._asdict() | {
            "fold": row["fold"],
            "mistake": ((row["fold"], bag) in mistakes or task.presenting.is_wrong(row))
            if predictions.labelled
            else None,
            "unfamiliar": row.get("unfamiliar"),
            "seen": bool(row.get("seen_in_training")),
        }
    return calls


def _about(run: ScoredRun) -> Json:
    record, score = run.record, run.scores().metrics.get(run.task.scoring.headline)
    return {
        "name": run.name,
        "key": run.key,
        "kind": record.kind,
        "level": record.level,
        "aggregator": record.settings["network"]["aggregator"],
        "covariates": bool(record.covariates),
        "score": score
        and {"title": run.task.scoring.headline_title, "mean": score["mean"], "interval": score.get("ci95")},
        "unseen": record.unseen,
        "warnings": record.warnings,
    }
