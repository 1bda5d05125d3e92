"""The charts that every task has."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wsi_pipeline.stages.aggregate.stopping import Epoch
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.charts.forest import forest_chart
from wsi_pipeline.stages.evaluate.drawing import Chart, figure_of, new_axes
from wsi_pipeline.stages.evaluate.effects import effect_rows
from wsi_pipeline.stages.evaluate.predictions import SLIDES, Predictions
from wsi_pipeline.stages.evaluate.scores.intervals import interval_cells


def result_charts(task: Task, predictions: Predictions) -> list[Chart]:
    """Draw the task's own charts where rows are scored, and for new slides their predictions and distances."""
    charts = task.presenting.charts(predictions) if predictions.scored_parts else []
    for part in predictions.parts:
        if part.fold is None:
            label, values = task.presenting.histogram_values(part, predictions.classes)
            distances = np.array(part.columns["distance"])
            charts.append(_histogram("predictions", "Predictions", label, values))
            charts.append(
                _histogram("distance", "Distance from the model's cohort", "Beyond 1 is unfamiliar", distances, limit=1)
            )
    return charts


def learning_charts(metric: str, histories: Sequence[Sequence[Epoch]], kept: Sequence[int]) -> list[Chart]:
    """Draw each fold's epochs, with a dot on the one that was `kept`, counted from 1."""
    titles = {
        "train_loss": "Training loss",
        "validation_loss": "Validation loss",
        "validation_metric": f"Validation {metric}",
    }
    charts = []
    for field, title in titles.items():
        axes = new_axes(field, f"{title}, by fold", "Epoch; a dot marks the one kept", "")
        for number, (history, best) in enumerate(zip(histories, kept, strict=True)):
            values = np.array([getattr(epoch, field) for epoch in history], float)
            (line,) = axes.plot(range(1, len(values) + 1), values, marker="o", markevery=[best - 1])
            figure_of(axes).series[line] = f"fold {number}"
        axes.locator_params("x", integer=True)
        charts.append(figure_of(axes))
    return charts


def score_charts(task: Task, predictions: Predictions, scores: Mapping[str, Any]) -> list[Chart]:
    """Draw what covariates and subgroups add to the `scores` of `all_scores`."""
    charts = []
    if "parts" in scores:
        sources = scores["parts"] | {"both": scores["metrics"]}
        charts.append(headline_chart(task, "parts", "Slides, covariates and both", "model", sources))
        charts.append(_effects_chart(task, predictions))
    if "subgroups" in scores:
        charts.append(headline_chart(task, "subgroups", "Scores by subgroup", "subgroup", scores["subgroups"]))
    return charts


def headline_chart(task: Task, name: str, title: str, column: str, groups: Mapping[str, Any]) -> Chart:
    """Draw the headline score in each group's metrics. `column` says what a group is."""
    scoring = task.scoring
    rows = []
    for group, metrics in groups.items():
        headline = metrics[scoring.headline]
        rows.append({column: group, "score": headline["mean"], **interval_cells(headline["ci95"])})
    axis = f"{scoring.headline_title} (95% CI)"
    return forest_chart(name, title, axis, rows, labels=list(groups), value="score", null=scoring.chance)


def _effects_chart(task: Task, predictions: Predictions) -> Chart:
    rows = effect_rows(task, predictions)
    labels = []
    for row in rows:
        label = f"{SLIDES}, per SD" if row["term"] == SLIDES else row["term"]
        labels.append(f"{label} ({row['class']})" if "class" in row else label)
    axis = f"{task.scoring.effect_name} (95% CI)"
    if task.scoring.effect_is_ratio:
        return forest_chart("effects", "Adjusted effects", axis, rows, labels, value="ratio", null=1, log=True)
    return forest_chart("effects", "Adjusted effects", axis, rows, labels, value="difference", null=0)


def _histogram(name: str, title: str, label: str, values: np.ndarray, limit: float | None = None) -> Chart:
    axes = new_axes(name, title, label, "Bags")
    counts, edges, _ = axes.hist(values, 20, range=(0, max(values.max(), limit)) if limit else None)
    bars = np.c_[edges[:-1], edges[1:], counts].tolist()
    figure_of(axes).rows = [{"from": low, "to": high, "bags": int(count)} for low, high, count in bars]
    axes.locator_params("y", integer=True)
    if limit:
        axes.axvline(limit, color="tab:red", linestyle="--")
    return figure_of(axes)
