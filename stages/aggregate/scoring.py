"""Samples and a model's outputs, in the form that metrics take."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.aggregate.cohort.samples import Sample, TaskName
from wsi_pipeline.stages.aggregate.metrics import Scored


def scored(task: TaskName, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> Scored:
    """Pair each sample's truth with its row of `output`."""
    patients = np.array([sample.patient for sample in samples])
    if task == "classification":
        return Scored(patients, np.array([classes.index(sample.label) for sample in samples], int), output)
    if task == "regression":
        return Scored(patients, np.array([sample.value for sample in samples], float), output)
    times = np.array([sample.time for sample in samples], float)
    return Scored(patients, times, output, np.array([sample.event for sample in samples], bool))
