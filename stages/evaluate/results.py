"""Predictions as the tables and the scores that a run keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

from wsi_pipeline.stages.cohort.tcga import site_of
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.task.scoring import Scored, ScoringPart
from wsi_pipeline.stages.evaluate.effects import effect_rows, slide_scores
from wsi_pipeline.stages.evaluate.predictions import COVARIATES, SLIDES, Part, Predictions, Row
from wsi_pipeline.stages.evaluate.scores.intervals import above_chance, inflation_of, paired_difference, summarise

GROUP_DRAWS = 200


def result_tables(task: Task, predictions: Predictions) -> dict[str, list[Row]]:
    """Return a run's tables by name."""
    tables = {"predictions": prediction_table(task, predictions)} | task.presenting.extra_tables(predictions)
    if predictions.covariates and predictions.scored_parts:
        tables["effects"] = effect_rows(task, predictions)
    return tables


def prediction_table(task: Task, predictions: Predictions) -> list[Row]:
    """Return the rows of predictions.csv: the predictions, and then the slides that have none."""
    return [*prediction_rows(task, predictions), *predictions.failures]


def prediction_rows(task: Task, predictions: Predictions) -> list[Row]:
    """Return a row for each prediction, in order of id and then of fold."""
    rows = []
    for part in predictions.parts:
        outputs = _output_columns(task, part, predictions.classes)
        for index, sample in enumerate(part.samples):
            row = predictions.names(part, sample)
            if predictions.labelled:
                row |= task.presenting.truth_columns(sample)
            row |= outputs[index]
            if site := site_of(sample):
                row["site"] = site
            if sample.group:
                row["subgroup"] = sample.group
            for covariate, value in zip(predictions.covariates, sample.covariates, strict=True):
                row[f"covariate_{covariate.name}"] = value
            if predictions.covariates and part.fold is None:
                row["covariate_note"] = sample.covariate_note
            row |= {name: values[index] for name, values in part.columns.items()}
            rows.append((sample.id, row))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0])]


def _output_columns(task: Task, part: Part, classes: Sequence[str]) -> list[Row]:
    """With covariates, each source's own output follows the combined one."""
    rows = task.presenting.output_columns(part, classes)
    for source, output in part.alone.items():
        for row, own in zip(rows, task.presenting.raw_columns(output, classes), strict=True):
            row |= {f"{source}_{name}": value for name, value in own.items()}
    if part.alone:
        for contrast, scores in slide_scores(task, part, classes).items():
            column = f"slides_score_{contrast}" if contrast else "slides_score"
            for row, score in zip(rows, scores.tolist(), strict=True):
                row[column] = score
    return rows


def all_scores(task: Task, predictions: Predictions, permutation_p: float | None = None) -> dict[str, Any]:
    """Return the content of metrics.json: the metrics over folds, how well the confidence held, and groups' metrics.

    `permutation_p`, where there is one, is the p-value of the slides alone.
    """
    parts = predictions.scored_parts
    if not parts:
        return {"task": task.name, "metrics": {}}
    scoring = task.scoring
    folds = predictions.scored(scoring)
    inflation = predictions.inflation
    metrics = summarise(scoring, folds, inflation=inflation) | scoring.extra_metrics(predictions)
    _add_p(scoring, metrics, folds, inflation, None if predictions.covariates else permutation_p)
    scores: dict[str, Any] = {"task": task.name, "folds": [part.name for part in parts], "metrics": metrics}
    if predictions.covariates:
        scores["parts"] = {}
        scores["gain"] = {}
        for source in (SLIDES, COVARIATES):
            alone = predictions.alone(source).scored(scoring)
            scores["parts"][source] = summarise(scoring, alone, inflation=inflation)
            if source == SLIDES:
                _add_p(scoring, scores["parts"][source], alone, inflation, permutation_p)
            scores["gain"][f"over_{source}"] = paired_difference(scoring, folds, alone, inflation=inflation)
    if confidence := scoring.confidence_scores(predictions):
        scores["confidence"] = confidence
    for section, field in (("sites", "site"), ("subgroups", "group")):
        names = {getattr(part.samples[row], field) for part in parts for row in part.scored_rows} - {None}
        if names:
            scores[section] = {name: _group_scores(task, predictions, field, name) for name in sorted(names)}
    return scores


def _add_p(
    scoring: ScoringPart, metrics: dict[str, Any], folds: Sequence[Scored], inflation: float, known: float | None
) -> None:
    """Give the headline metric, and the one that is tested for it, the one-sided p-value against chance."""
    p = above_chance(scoring, folds, inflation) if known is None else known
    for name in (scoring.headline, scoring.tested):
        metrics[name]["p"] = p


def chance_note(scoring: ScoringPart, metrics: Mapping[str, Any]) -> str:
    """Give the headline metric's p-value in words, if it has one."""
    p = metrics.get(scoring.headline, {}).get("p")
    if p is None:
        return ""
    return f"Against chance, {'p < 0.0001' if p < 1e-4 else f'p = {p:.2g}'} (one-sided)."


def left_out_note(metrics: dict[str, Any]) -> str:
    """Say how many patients some metrics leave out, if they leave out any."""
    counts = [
        f"{name} {metric['patients_left_out']}" for name, metric in metrics.items() if "patients_left_out" in metric
    ]
    if not counts:
        return ""
    return f"Patients who count towards no mean, since the score is undefined in their fold: {', '.join(counts)}."


def _group_scores(task: Task, predictions: Predictions, field: str, name: str) -> dict[str, Any]:
    folds = []
    for part in predictions.parts:
        rows = [row for row in part.scored_rows if getattr(part.samples[row], field) == name]
        if rows:
            folds.append(replace(part, scored_rows=rows).scored(task.scoring, predictions.classes))
    scores = summarise(
        task.scoring, folds, draws=GROUP_DRAWS, inflation=inflation_of(ceil(len(folds) / predictions.repeats))
    )
    patients = {patient for fold in folds for patient in fold.patients}
    return {"patients": len(patients)} | {metric: scores[metric] for metric in task.scoring.site_metrics}
