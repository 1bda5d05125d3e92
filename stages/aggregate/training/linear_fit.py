"""Fitting `linear`. It has no epoch to choose, so a fold's validation patients are trained on too."""

import numpy as np
import torch

from wsi_pipeline.stages.aggregate.bags import Bag, Bags
from wsi_pipeline.stages.aggregate.model import Model
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.ridge import fit_ridge
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Cohort, Split
from wsi_pipeline.stages.common.task import Task


def fit_linear(
    task: Task, cohort: Cohort, split: Split, bags: Bags, network: NetworkSettings, settings: TrainSettings
) -> tuple[Model, dict[str, np.ndarray]]:
    """Return the model, and the outputs that inner models give the patients whom they never saw.

    Those are under `validation` for the split's validation patients, and under `inner` for its training patients.
    Where `network.reads_only_the_mean`, a bag may be given as one row, its mean.
    """
    indices = [*split.train, *split.validation]
    samples = [cohort.samples[index] for index in indices]
    means = np.stack([bag.features.mean(0, dtype=np.float32) for bag in bags.stream(indices)])
    as_cox = settings.model_copy(update={"survival_loss": "cox"})  # For survival it is always a Cox model.
    objective = task.objective.fit_objective(cohort.classes, samples, as_cox)
    model = Model(network, objective, means.shape[1])
    model.scaler.fit(Bag(mean[None]) for mean in means)
    if not settings.standardise:
        model.scaler.gain.fill_(1)
    if network.zscore:
        rows = np.stack([model.embed(bag) for bag in bags.stream(indices)])
    else:
        rows = model.scaler(torch.from_numpy(means)).numpy()
    family = task.objective.fit_family(cohort.classes, samples, settings.balance != "none")
    ridge = fit_ridge(task, family, rows.astype(np.float64), samples, settings.seed)
    for parameter, values in zip(model.network.head_parameters(), (ridge.weights.T, ridge.bias), strict=True):
        parameter.data.copy_(torch.from_numpy(values))
    inner, validation = np.split(family.predict(ridge.held_out), [len(split.train)])
    return model.eval(), {"inner": inner, "validation": validation}
