"""The charts that every task has."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from wsi_pipeline.stages.aggregate.stopping import Epoch
from wsi_pipeline.stages.evaluate.drawing import figure_of, new_axes
from wsi_pipeline.stages.evaluate.predictions import Predictions
from wsi_pipeline.stages.evaluate.task import EvaluationTask


def result_charts(task: EvaluationTask, predictions: Predictions) -> list[Figure]:
    """Draw the task's own charts where rows are scored, and for new slides their predictions and distances."""
    figures = task.charts(predictions) if predictions.scored_parts else []
    for part in predictions.parts:
        if part.fold is None:
            output, distances = part.output, np.array(part.columns["distance"])
            figures += [
                _histogram(output.max(1) if output.ndim > 1 else output, "Predictions", task.output_label),
                _histogram(distances, "Distance from the training cohort", "Beyond 1 is unfamiliar", limit=1),
            ]
    return figures


def learning_charts(metric: str, histories: Sequence[Sequence[Epoch]], kept: Sequence[int]) -> list[Figure]:
    """Draw each fold's epochs, with a dot on the one that was `kept`, counted from 1."""
    titles = {
        "train_loss": "Training loss",
        "validation_loss": "Validation loss",
        "validation_metric": f"Validation {metric}",
    }
    figures = []
    for field, title in titles.items():
        axes = new_axes(f"{title}, by fold", "Epoch; a dot marks the one kept", "")
        for history, best in zip(histories, kept, strict=True):
            values = np.array([getattr(epoch, field) for epoch in history], float)
            axes.plot(range(1, len(values) + 1), values, marker="o", markevery=[best - 1])
        axes.locator_params("x", integer=True)
        figures.append(figure_of(axes))
    return figures


def _histogram(values: np.ndarray, title: str, label: str, limit: float | None = None) -> Figure:
    axes = new_axes(title, label, "Bags")
    axes.hist(values, 20, range=(min(0, values.min()), max(values.max(), limit or 0)) if limit else None)
    axes.locator_params("y", integer=True)
    if limit:
        axes.axvline(limit, color="tab:red", linestyle="--")
    return figure_of(axes)
