"""Predictions as tables and scores."""

from dataclasses import replace
from typing import Any

from wsi_pipeline.stages.evaluate.metrics import summarise
from wsi_pipeline.stages.evaluate.predictions import Predictions, Row
from wsi_pipeline.stages.evaluate.task import EvaluationTask


def result_tables(task: EvaluationTask, predictions: Predictions) -> dict[str, list[Row]]:
    return {"predictions": prediction_rows(task, predictions)} | task.extra_tables(predictions)


def prediction_rows(task: EvaluationTask, predictions: Predictions) -> list[Row]:
    """Return a row for each prediction, in order of id and then of fold."""
    rows = []
    for part in predictions.parts:
        outputs = task.output_columns(part, predictions.classes)
        for index, sample in enumerate(part.samples):
            truth = task.truth_columns(sample) if predictions.labelled else {}
            row = predictions.names(part, sample) | truth | outputs[index]
            row |= {"site": sample.site} if sample.site else {}
            rows.append((sample.id, row | {name: values[index] for name, values in part.columns.items()}))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0])]


def all_scores(task: EvaluationTask, predictions: Predictions) -> dict[str, Any]:
    """Return the metrics over folds, how well the confidence held, and the metrics by site."""
    if not (parts := predictions.scored_parts):
        return {"task": task.name, "metrics": {}}
    folds = predictions.scored(task)
    scores = {"task": task.name, "folds": [part.name for part in parts], "metrics": summarise(task, folds)}
    if confidence := task.confidence_scores(predictions):
        scores["confidence"] = confidence
    if sites := sorted({part.samples[row].site or "" for part in parts for row in part.scored_rows} - {""}):
        scores["sites"] = {site: _site_scores(task, predictions, site) for site in sites}
    return scores


def _site_scores(task: EvaluationTask, predictions: Predictions, site: str) -> dict[str, Any]:
    folds = []
    for part in predictions.parts:
        if rows := [row for row in part.scored_rows if part.samples[row].site == site]:
            folds.append(replace(part, scored_rows=rows).scored(task, predictions.classes))
    scores = summarise(task, folds, draws=200)
    patients = {patient for fold in folds for patient in fold.patients}
    return {"patients": len(patients)} | {name: scores[name] for name in task.site_metrics}
