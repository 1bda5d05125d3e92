"""Predictions in words: one bag's, and those that were most wrong."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.task.presenting import Mistake
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions

MOST_MISTAKES = 6


def verdict(task: Task, part: Part, output: np.ndarray, classes: Sequence[str]) -> str:
    by = "the ensemble" if part.fold is None else f"fold {part.name}, which held it out"
    return f"{task.presenting.verdict(output, classes)}, by {by}"


def worst_mistakes(task: Task, predictions: Predictions) -> list[Mistake]:
    found = (mistake for part in predictions.parts for mistake in task.presenting.mistakes(part, predictions.classes))
    return sorted(found, key=lambda mistake: -mistake.size)[:MOST_MISTAKES]
