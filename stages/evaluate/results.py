"""Predictions as tables and scores."""

from dataclasses import replace
from typing import Any

from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.effects import effect_rows, slide_scores
from wsi_pipeline.stages.evaluate.predictions import Predictions, Row
from wsi_pipeline.stages.evaluate.scores.intervals import inflation_of, paired_difference, summarise


def result_tables(task: Task, predictions: Predictions) -> dict[str, list[Row]]:
    effects = effect_rows(task, predictions) if predictions.covariates else []
    tables = {"predictions": prediction_rows(task, predictions)} | task.presenting.extra_tables(predictions)
    return tables | ({"effects": effects} if effects else {})


def prediction_rows(task: Task, predictions: Predictions) -> list[Row]:
    """Return a row for each prediction, in order of id and then of fold."""
    rows = []
    for part in predictions.parts:
        outputs = task.presenting.output_columns(part, predictions.classes)
        for source, output in part.alone.items():
            for row, raw in zip(outputs, task.presenting.raw_columns(output, predictions.classes), strict=True):
                row |= {f"{source}_{name}": value for name, value in raw.items()}
        for contrast, scores in slide_scores(task, part, predictions.classes).items() if part.alone else ():
            for row, score in zip(outputs, scores.tolist(), strict=True):
                row[f"slides_score_{contrast}".rstrip("_")] = score
        for index, sample in enumerate(part.samples):
            truth = task.presenting.truth_columns(sample) if predictions.labelled else {}
            row = predictions.names(part, sample) | truth | outputs[index]
            row |= {"site": sample.site} if sample.site else {}
            row |= {"subgroup": sample.group} if sample.group else {}
            row |= {
                f"covariate_{each.name}": v for each, v in zip(predictions.covariates, sample.covariates, strict=True)
            }
            if predictions.covariates and part.fold is None:
                row["covariate_note"] = sample.covariate_note
            rows.append((sample.id, row | {name: values[index] for name, values in part.columns.items()}))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0])]


def all_scores(task: Task, predictions: Predictions) -> dict[str, Any]:
    """Return the metrics over folds, how well the confidence held, and the metrics by site."""
    if not (parts := predictions.scored_parts):
        return {"task": task.name, "metrics": {}}
    folds, inflation = predictions.scored(task.scoring), predictions.inflation
    metrics = summarise(task.scoring, folds, inflation=inflation) | task.scoring.extra_metrics(predictions)
    scores: dict[str, Any] = {"task": task.name, "folds": [part.name for part in parts], "metrics": metrics}
    if predictions.covariates:
        alone = {source: predictions.alone(source).scored(task.scoring) for source in ("slides", "covariates")}
        scores["parts"] = {source: summarise(task.scoring, each, inflation=inflation) for source, each in alone.items()}
        scores["gain"] = {
            f"over_{s}": paired_difference(task.scoring, folds, each, inflation=inflation) for s, each in alone.items()
        }
    if confidence := task.scoring.confidence_scores(predictions):
        scores["confidence"] = confidence
    for section, field in (("sites", "site"), ("subgroups", "group")):
        names = {getattr(part.samples[row], field) for part in parts for row in part.scored_rows} - {None}
        if names:
            scores[section] = {name: _group_scores(task, predictions, field, name) for name in sorted(names)}
    return scores


def _group_scores(task: Task, predictions: Predictions, field: str, name: str) -> dict[str, Any]:
    folds = []
    for part in predictions.parts:
        if rows := [row for row in part.scored_rows if getattr(part.samples[row], field) == name]:
            folds.append(replace(part, scored_rows=rows).scored(task.scoring, predictions.classes))
    scores = summarise(task.scoring, folds, draws=200, inflation=inflation_of(len(folds)))
    patients = {patient for fold in folds for patient in fold.patients}
    return {"patients": len(patients)} | {metric: scores[metric] for metric in task.scoring.site_metrics}
