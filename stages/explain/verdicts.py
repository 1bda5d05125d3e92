"""Predictions in words: one bag's, and those that were most wrong."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.evaluate.predictions import Part, Predictions
from wsi_pipeline.stages.explain.task import ExplanationTask, Mistake

MOST_MISTAKES = 6


def verdict(task: ExplanationTask, part: Part, output: np.ndarray, classes: Sequence[str]) -> str:
    by = "the ensemble" if part.fold is None else f"fold {part.name}, which held it out"
    return f"{task.verdict(output, classes)}, by {by}"


def worst_mistakes(task: ExplanationTask, predictions: Predictions) -> list[Mistake]:
    found = (mistake for part in predictions.parts for mistake in task.mistakes(part, predictions.classes))
    return sorted(found, key=lambda mistake: -mistake.size)[:MOST_MISTAKES]
