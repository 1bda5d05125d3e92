"""Inner folds, which a network is trained on when its validation patients are too few to set the operating point.

The other folds' held-out predictions will not do for that: their models were trained on this fold's test patients.
"""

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
    return {
        fold: _inside(experiment, fold)
        for fold in range(len(experiment.splits))
        if task.scoring.threshold_shortage(experiment.validation(fold), experiment.cohort.classes, evidence)
    }


def inner_outputs(folder: OutputFolder, inner: Experiment, outer: Split) -> np.ndarray:
    """Return the trained inner folds' held-out outputs, for the `outer` fold's training samples in their order."""
    by_sample: dict[int, object] = {}
    for split, step in zip(inner.splits, fold_steps(folder, inner), strict=True):
        by_sample |= dict(zip(split.test, step.record().outputs["test"], strict=True))
    return np.array([by_sample[index] for index in outer.train])


def _inside(experiment: Experiment, fold: int) -> Experiment:
    return experiment.redivided(lambda outer: inner_splits(outer.task, outer.cohort, outer.splits[fold]))
