"""Shrinking a trained network toward the linear floor, which is a ridge model of each bag's mean feature.

With few patients or a weak signal the floor is often the better of the two, and their blend is better than either.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wsi_pipeline.stages.aggregate.bags import Bag, Bags
from wsi_pipeline.stages.aggregate.model import Model, Scaler
from wsi_pipeline.stages.aggregate.objective import Objective
from wsi_pipeline.stages.aggregate.ridge import fit_ridge
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.common.task import Task

SHARES = np.linspace(0.01, 0.99, 50)
# It leans toward the floor, with a mean of 0.6. The validation patients flatter the network, whose epoch they chose.
PRIOR = SHARES**0.5


@dataclass(frozen=True)
class Shrunk:
    """The floor's share of the logits, and the blend's outputs for the validation patients.

    The floor is fitted on those patients too, so their outputs take it from inner models that never saw them.
    """

    share: float
    validation: np.ndarray


def shrink_toward_floor(
    model: Model, task: Task, cohort: Cohort, split: Split, bags: Bags, settings: TrainSettings
) -> Shrunk:
    """Fit the floor on a fold's training and validation patients, and blend it into the model."""
    indices = [*split.train, *split.validation]
    samples = [cohort.samples[index] for index in indices]
    training = samples[: len(split.train)]
    validation = samples[len(split.train) :]

    means = torch.stack([torch.from_numpy(bag.features).float().mean(0) for bag in bags.stream(indices)])
    scaler = Scaler(means.shape[1])
    scaler.fit([Bag(means.numpy())])
    # Fitted on the same patients as the network's objective, it has the same class weights and units.
    family = task.objective.fit_family(cohort.classes, training, settings.balance != "none")
    ridge = fit_ridge(task, family, scaler(means).double().numpy(), samples, settings.seed)

    network_logits = model.logits(bags.stream(split.validation))
    floor_logits = torch.from_numpy(ridge.held_out[len(training) :]).float()
    share = settings.floor_share
    if share is None:
        share = likely_share(model.objective, network_logits, floor_logits, validation)

    # The network's input is scaled by the spread of the tiles, and the ridge's by that of the bags' means.
    weights = torch.from_numpy(ridge.weights.T).float() * scaler.gain
    bias = torch.from_numpy(ridge.bias).float() + weights @ (model.scaler.mean.cpu() - scaler.mean)
    model.network.blend_with(weights / model.scaler.gain.cpu(), bias, share)
    model.to(model.device)
    blended = torch.lerp(network_logits, floor_logits, share)
    return Shrunk(share, model.objective.predict(blended).double().numpy())


def likely_share(objective: Objective, network: Tensor, floor: Tensor, samples: list[Sample]) -> float:
    """Return the mean of all shares, each weighted by how well its blend of these logits explains the samples.

    The best share would be a matter of luck on a few dozen patients. The mean moves only as far as they show.
    The weight, loss^(−n/2), is the likelihood under squared error of unknown variance, and needs no unit of loss.
    """
    weights = PRIOR
    if samples:
        losses = np.array([float(objective.loss(torch.lerp(network, floor, share), samples)) for share in SHARES])
        losses = losses.clip(min=1e-9)
        weights = PRIOR * (losses.min() / losses) ** (len(samples) / 2)
    return round(float(np.average(SHARES, weights=weights)), 3)
