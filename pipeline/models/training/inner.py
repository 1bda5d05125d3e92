"""Inner folds, which a network is trained on when its validation patients are too few to set the operating point.

The other folds' held-out predictions will not do for that: their models were trained on this fold's test patients.
"""

from dataclasses import replace

import numpy as np

from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.models.training.merged_fold import fold_steps
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.cohort.samples import Split
from wsi_pipeline.stages.evaluate.inner_folds import check_operating_point, inner_splits


def inner_experiments(experiment: Experiment) -> dict[int, Experiment]:
    """Return an experiment for each fold that needs one, by the fold's number. `linear` has inner folds of its own."""
    task = experiment.task
    evidence = experiment.settings.evidence
    check_operating_point(task, experiment.cohort, experiment.splits, evidence)
    if experiment.settings.network.is_linear:
        return {}
    inner = {}
    for fold, split in enumerate(experiment.splits):
        if splits := inner_splits(task, experiment.cohort, split, evidence):
            inner[fold] = _on_splits(experiment, tuple(splits))
    return inner


def inner_outputs(folder: OutputFolder, inner: Experiment, outer: Split) -> np.ndarray:
    """Return the trained inner folds' held-out outputs, for the `outer` fold's training samples in their order."""
    by_sample: dict[int, object] = {}
    for split, step in zip(inner.splits, fold_steps(folder, inner), strict=True):
        by_sample |= dict(zip(split.test, step.record().outputs["test"], strict=True))
    return np.array([by_sample[index] for index in outer.train])


def _on_splits(experiment: Experiment, splits: tuple[Split, ...]) -> Experiment:
    candidates = tuple(_on_splits(candidate, splits) for candidate in experiment.candidates)
    return replace(experiment, splits=splits, candidates=candidates)
