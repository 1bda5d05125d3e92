"""The cohort page's table: a row for each slide, and what is said of the run above it."""

import threading
import time
from statistics import median

from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.reports.pages.contact_sheet import LITTLE_TISSUE
from wsi_pipeline.reports.predictions import describe_target, list_predictions, mistake_rule, slides_left_out
from wsi_pipeline.runner.records import Json
from wsi_pipeline.stages.cohort.identifiers import tcga_patient
from wsi_pipeline.viewer.results import Selection
from wsi_pipeline.viewer.slide import SlideResults

REST = 5  # During a job, the folder is left alone for this many times as long as it took to read.
FINISHED_AS = {"segment": "tissue found", "tile": "tiled"}


class CohortTable:
    """Keeps the latest table, since reading 10,000 slides' records takes seconds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._selection: Selection | None = None
        self._table: Json = {}
        self._stale_at = 0.0

    def read(self, selection: Selection, job_is_running: bool) -> Json:
        with self._lock:
            began = time.monotonic()
            is_stale = job_is_running and not selection.run and began > self._stale_at
            if selection is not self._selection or is_stale:
                self._table = {"run": selection.run and _describe_run(selection.run), "slides": _rows(selection)}
                self._selection = selection
                self._stale_at = began + (1 + REST) * (time.monotonic() - began)
            return self._table


def _rows(selection: Selection) -> list[Json]:
    run = selection.run
    predictions = _predictions_by_bag(run) if run else {}
    left_out = slides_left_out(run.record.flow) if run else {}
    reasons = {slide: reason for reason, slides in left_out.items() for slide in slides}
    rows = []
    for slide in selection.ids:
        row = _slide_row(selection.slide(slide))
        if run and slide in selection.bags:
            sample = selection.bags[slide].sample
            row |= predictions[sample.id]
            if run.record.patients_known:
                row["patient"] = sample.patient
        elif run and row["status"] == "done":
            row["status"] = "excluded" if slide in run.record.flow.excluded else "not predicted"
            row["progress"] = reasons.get(slide, "")
        rows.append(row)
    _warn_of_little_tissue(rows)
    return rows


def _slide_row(slide: SlideResults) -> Json:
    state = slide.state
    status = state.status.replace("_", " ")
    if status == "done" and slide.until:
        status = FINISHED_AS.get(slide.until, status)
    warnings = list(state.warnings or (slide.scan.warnings if slide.scan else []))
    is_lost = state.status in ("failed", "no_tissue")
    if is_lost:
        warnings.insert(0, state.message)
    return {
        "id": slide.id,
        "patient": tcga_patient(slide.id),
        "version": slide.version,
        "status": status,
        "progress": "" if is_lost else state.message,
        "warnings": warnings,
        "tiles": state.tiles,
        "area": slide.tissue.record.tissue_mm2 if slide.tissue else None,
    }


def _warn_of_little_tissue(rows: list[Json]) -> None:
    """Judge a slide by its area or, where that is unknown as for imported features, by its tiles."""
    usual = {measure: median([row[measure] for row in rows if row[measure]] or [0]) for measure in ("area", "tiles")}
    for row in rows:
        measure = "area" if row["area"] else "tiles"
        if row[measure] and row[measure] < LITTLE_TISSUE * usual[measure]:
            row["warnings"].append("far less tissue than most of the cohort")


def _predictions_by_bag(run: ScoredRun) -> dict[str, Json]:
    """Return what was predicted for each bag, by the first fold that held it out. What was not measured is None."""
    by_bag: dict[str, Json] = {}
    for bag, row, is_mistake in list_predictions(run):
        if bag not in by_bag:
            by_bag[bag] = run.task.presenting.call(row, run.predictions)._asdict() | {
                "fold": row["fold"],
                "mistake": is_mistake if run.record.labelled else None,
                "unfamiliar": row.get("unfamiliar"),
                "seen": bool(row.get("seen_in_training")),
            }
    return by_bag


def _describe_run(run: ScoredRun) -> Json:
    record = run.record
    scoring = run.task.scoring
    score = run.scores().metrics.get(scoring.headline)
    return {
        "name": run.name,
        "key": run.key,
        "kind": record.kind,
        "level": record.level,
        "aggregator": record.settings["network"]["aggregator"],
        "target": describe_target(run),
        "mistake_rule": mistake_rule(run),
        "covariates": bool(record.covariates),
        "score": score and {"title": scoring.headline_title, "mean": score["mean"], "interval": score.get("ci95")},
        "unseen": record.unseen,
        "warnings": record.warnings,
    }
