"""Shrinking a trained network toward the linear floor, which is a ridge model of each bag's mean feature.

With few patients or a weak signal the floor is often the better of the two, and their blend is better than either.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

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


class FittedFloor(NamedTuple):
    """A floor, for the tiles as a network's scaler gives them, and its inner models' logits for validation patients."""

    weight: Tensor
    bias: Tensor
    validation: Tensor


class Axes(NamedTuple):
    """The scale and the principal directions of a fold's bag means. Finding them is half of a floor's cost."""

    scaler: Scaler
    directions: np.ndarray

    @classmethod
    def of(cls, means: Tensor) -> "Axes":
        scaler = _scaler_of(means)
        return cls(scaler, np.linalg.svd(scaler(means).double().numpy(), full_matrices=False).Vh)


def _scaler_of(means: Tensor) -> Scaler:
    scaler = Scaler(means.shape[1])
    scaler.fit([Bag(means.numpy())])
    return scaler


def shrink_toward_floor(
    model: Model, task: Task, cohort: Cohort, split: Split, bags: Bags, settings: TrainSettings
) -> Shrunk:
    """Fit the floor on a fold's training and validation patients, and blend it into the model."""
    floor = fit_floor(model.scaler, task, cohort, split, bag_means(bags, [*split.train, *split.validation]), settings)
    network_logits = model.logits(bags.stream(split.validation))
    share = settings.floor_share
    if share is None:
        validation = [cohort.samples[index] for index in split.validation]
        share = likely_share(model.objective, network_logits, floor.validation, validation)
    model.network.blend_with(floor.weight, floor.bias, share)
    model.to(model.device)
    blended = torch.lerp(network_logits, floor.validation, share)
    return Shrunk(share, model.objective.predict(blended).double().numpy())


def bag_means(bags: Bags, indices: Iterable[int]) -> Tensor:
    return torch.stack([torch.from_numpy(bag.features).float().mean(0) for bag in bags.stream(indices)])


def fit_floor(
    of_network: Scaler,
    task: Task,
    cohort: Cohort,
    split: Split,
    means: Tensor,
    settings: TrainSettings,
    shared: Axes | None = None,
) -> FittedFloor:
    """Fit the ridge on the `means` of a fold's training bags, which those of its validation bags follow.

    `shared` are the axes of a joint training's fold, which serve all of its targets.
    """
    samples = [cohort.samples[index] for index in (*split.train, *split.validation)]
    training = samples[: len(split.train)]
    scaler = shared.scaler if shared else _scaler_of(means)
    rows = scaler(means).double().numpy()
    # Fitted on the same patients as the network's objective, it has the same class weights and units.
    family = task.objective.fit_family(cohort.classes, training, settings.balance != "none")
    if shared:
        ridge = fit_ridge(task, family, rows @ shared.directions.T, samples, settings.seed, rotated=True)
        ridge = replace(ridge, weights=shared.directions.T @ ridge.weights)
    else:
        ridge = fit_ridge(task, family, rows, samples, settings.seed)

    # The network's input is scaled by the spread of the tiles, and the ridge's by that of the bags' means.
    weights = torch.from_numpy(ridge.weights.T).float() * scaler.gain
    bias = torch.from_numpy(ridge.bias).float() + weights @ (of_network.mean.cpu() - scaler.mean)
    validation = torch.from_numpy(ridge.held_out[len(training) :]).float()
    return FittedFloor(weights / of_network.gain.cpu(), bias, validation)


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
