"""The scores and tables of held-out cohorts, beside those of the cohort that the model was developed on."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.comparison import with_interval
from wsi_pipeline.stages.evaluate.predictions import Predictions, Row
from wsi_pipeline.stages.evaluate.results import all_scores, result_tables
from wsi_pipeline.stages.evaluate.scores.intervals import interval_cells

EXTERNAL = "external"
DETAILS = "external_details"
DEVELOPMENT = "development"

Metrics = Mapping[str, Any]
"""The `metrics` of metrics.json."""


def with_development(development: Any, held_out: Mapping[str, Any]) -> dict[str, Any]:
    """Put something of the development cohort before that of the held-out ones, under a name that none of them has."""
    name = f"{DEVELOPMENT} (cross-validated)" if DEVELOPMENT in held_out else DEVELOPMENT
    return {name: development, **held_out}


def external_scores(task: Task, held_out: Mapping[str, Predictions]) -> dict[str, dict[str, Any]]:
    """Return two sections of metrics.json: each cohort's metrics, and whatever else a prediction's file has."""
    metrics = {}
    details = {}
    for name, predictions in held_out.items():
        scores = all_scores(task, predictions)
        metrics[name] = scores["metrics"]
        others = {section: scores[section] for section in scores if section not in ("task", "folds", "metrics")}
        unfamiliar = sum(sum(part.columns["unfamiliar"]) for part in predictions.parts)
        details[name] = {"patients": scored_patients(predictions), "unfamiliar": unfamiliar} | others
    return {EXTERNAL: metrics, DETAILS: details}


def external_tables(
    task: Task,
    development: Predictions,
    of_development: Metrics,
    held_out: Mapping[str, Predictions],
    of_held_out: Mapping[str, Metrics],
) -> dict[str, list[Row]]:
    """Return by name the one table of every cohort's scores, and the tables that `predict` would write."""
    tables: dict[str, list[Row]] = defaultdict(list)
    cohorts = with_development(development, held_out)
    for name, metrics in with_development(of_development, of_held_out).items():
        for metric, score in metrics.items():
            row = {"cohort": name, "patients": scored_patients(cohorts[name]), "metric": metric, "mean": score["mean"]}
            tables[EXTERNAL].append(row | interval_cells(score["ci95"]))
    for name, predictions in held_out.items():
        for table, rows in result_tables(task, predictions).items():
            tables[f"{EXTERNAL}_{table}"] += [{"cohort": name} | row for row in rows]
    return tables


def score_table(scores: Mapping[str, Any], development_patients: int) -> list[list[str]]:
    """Return as text, from a whole metrics.json, a table with a column for each cohort. Its first row is its head."""
    cohorts = with_development(scores["metrics"], scores[EXTERNAL])
    patients = [development_patients, *(details["patients"] for details in scores[DETAILS].values())]
    table = [["", *cohorts], ["patients", *map(str, patients)]]
    for metric in scores["metrics"]:
        table.append([metric, *(estimate_text(metrics.get(metric)) for metrics in cohorts.values())])
    return table


def estimate_text(score: Mapping[str, Any] | None) -> str:
    """Write one of the `metrics` with its interval."""
    if not score or score["mean"] is None:
        return "undefined"
    low, high = score["ci95"] or (None, None)
    return with_interval(score["mean"], low, high, ".3f")


def scored_patients(predictions: Predictions) -> int:
    return len({part.samples[row].patient for part in predictions.parts for row in part.scored_rows})
