"""Models' outputs to parts, with their confidence."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from wsi_pipeline.stages.aggregate.bags import Bags
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.errors import PipelineError
from wsi_pipeline.stages.evaluate.metrics import Scored
from wsi_pipeline.stages.evaluate.predictions import Confidence, Part
from wsi_pipeline.stages.evaluate.task import EvaluationTask

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model


def fold_outputs(task: EvaluationTask, model: "Model", split: Split, bags: Bags) -> dict[str, np.ndarray]:
    """Return the outputs that `held_out_part` takes."""
    rows = {"test": split.test, "validation": split.validation, "train": split.train * task.confidence_needs_training}
    return {name: model.predict(bags.stream(indices)) for name, indices in rows.items()}


def held_out_part(
    task: EvaluationTask, cohort: Cohort, split: Split, fold: int, outputs: Mapping[str, ArrayLike], coverage: float
) -> Part:
    """Return a fold's test predictions, with a confidence that is fitted without them."""
    tested = np.array(outputs["test"])

    def scored(name: str, indices: Sequence[int]) -> Scored:
        output = np.reshape(outputs[name], (len(indices), *tested.shape[1:]))
        return task.scored(cohort.classes, [cohort.samples[index] for index in indices], output)

    training = scored("train", split.train) if task.confidence_needs_training else None
    confidence = task.fit_confidence(training, scored("validation", split.validation), coverage)
    samples = [cohort.samples[index] for index in split.test]
    return Part(split.name, fold, samples, tested, list(range(len(samples))), confidence)


def ensemble_part(
    task: EvaluationTask,
    samples: Sequence[Sample],
    outputs: np.ndarray,
    confidence: Confidence,
    distances: np.ndarray,
    seen: Sequence[bool],
) -> Part:
    """Average `outputs` [folds, samples, ...]. Samples that were `seen` in training count towards no score."""
    if not np.isfinite(outputs).all():
        raise PipelineError(
            "The model's outputs are not finite for these features. Check that they are the right ones."
        )
    scored_rows = [row for row, sample in enumerate(samples) if task.is_labelled(sample) and not seen[row]]
    columns = {
        "distance": distances.round(4).tolist(),
        "unfamiliar": (distances > 1).astype(int).tolist(),
        "seen_in_training": list(map(int, seen)),
    }
    return Part("ensemble", None, samples, outputs.mean(0), scored_rows, confidence, outputs, columns)
