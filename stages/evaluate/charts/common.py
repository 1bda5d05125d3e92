"""The charts that every task has."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wsi_pipeline.stages.aggregate.stopping import Epoch
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.charts.forest import forest_chart
from wsi_pipeline.stages.evaluate.drawing import Chart, figure_of, new_axes
from wsi_pipeline.stages.evaluate.effects import effect_rows
from wsi_pipeline.stages.evaluate.predictions import Predictions


def result_charts(task: Task, predictions: Predictions) -> list[Chart]:
    """Draw the task's own charts where rows are scored, and for new slides their predictions and distances."""
    figures = task.presenting.charts(predictions) if predictions.scored_parts else []
    for part in predictions.parts:
        if part.fold is None:
            output, distances = part.output, np.array(part.columns["distance"])
            figures += [
                _histogram(output.max(1) if output.ndim > 1 else output, "Predictions", task.presenting.output_label),
                _histogram(distances, "Distance from the training cohort", "Beyond 1 is unfamiliar", limit=1),
            ]
    return figures


def learning_charts(metric: str, histories: Sequence[Sequence[Epoch]], kept: Sequence[int]) -> list[Chart]:
    """Draw each fold's epochs, with a dot on the one that was `kept`, counted from 1."""
    titles = {
        "train_loss": "Training loss",
        "validation_loss": "Validation loss",
        "validation_metric": f"Validation {metric}",
    }
    figures = []
    for field, title in titles.items():
        axes = new_axes(field, f"{title}, by fold", "Epoch; a dot marks the one kept", "")
        for number, (history, best) in enumerate(zip(histories, kept, strict=True)):
            values = np.array([getattr(epoch, field) for epoch in history], float)
            (line,) = axes.plot(range(1, len(values) + 1), values, marker="o", markevery=[best - 1])
            figure_of(axes).series[line] = f"fold {number}"
        axes.locator_params("x", integer=True)
        figures.append(figure_of(axes))
    return figures


def _histogram(values: np.ndarray, title: str, label: str, limit: float | None = None) -> Chart:
    axes = new_axes(title.split()[0].lower(), title, label, "Bags")
    counts, edges, _ = axes.hist(
        values, 20, range=(min(0, values.min()), max(values.max(), limit or 0)) if limit else None
    )
    figure_of(axes).rows = [
        {"from": a, "to": b, "bags": int(n)} for a, b, n in np.c_[edges[:-1], edges[1:], counts].tolist()
    ]
    axes.locator_params("y", integer=True)
    if limit:
        axes.axvline(limit, color="tab:red", linestyle="--")
    return figure_of(axes)


def score_charts(task: Task, predictions: Predictions, scores: Mapping[str, Any]) -> list[Chart]:
    """Draw what covariates and subgroups add to `all_scores`."""

    def forest(name: str, title: str, column: str, metrics: Mapping[str, Any]) -> Chart:
        rows = [
            {column: key, "score": each[task.scoring.headline]["mean"]}
            | dict(zip(("ci_low", "ci_high"), each[task.scoring.headline]["ci95"] or (None, None), strict=True))
            for key, each in metrics.items()
        ]
        return forest_chart(
            name, title, f"{task.scoring.headline_title} (95% CI)", rows, list(metrics), "score", task.scoring.chance
        )

    charts = []
    if "parts" in scores:
        sources = scores["parts"] | {"both": scores["metrics"]}
        charts.append(forest("parts", "Slides, covariates and both", "model", sources))
        rows, value = effect_rows(task, predictions), "ratio" if task.scoring.effect_is_ratio else "difference"
        labels = [
            row["term"] + ", per SD" * (row["term"] == "slides") + f" ({row.get('class')})" * ("class" in row)
            for row in rows
        ]
        axis, is_ratio = f"{task.scoring.effect_name} (95% CI)", task.scoring.effect_is_ratio
        charts.append(forest_chart("effects", "Adjusted effects", axis, rows, labels, value, is_ratio, is_ratio))
    if "subgroups" in scores:
        charts.append(forest("subgroups", "Scores by subgroup", "subgroup", scores["subgroups"]))
    return charts
