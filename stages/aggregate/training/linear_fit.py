"""Fitting `linear`. It has no epoch to choose, so a fold's validation patients are trained on too.

The fit is all NumPy, since importing torch takes longer than it does. What it saves is restored like any `Model`.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from wsi_pipeline.stages.aggregate.bags import Bag, Bags, centre_and_gain
from wsi_pipeline.stages.aggregate.family import Family
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.ridge import fit_ridge
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Cohort, Split
from wsi_pipeline.stages.common.task import Task

ZSCORE_EPSILON = 1e-5  # that of torch's layer norm


@dataclass(frozen=True)
class MeanTile:
    """Turns a bag into the one row that the ridge sees: the mean of its scaled tiles."""

    centre: np.ndarray
    gain: np.ndarray
    zscore: bool

    def rows(self, bags: Iterable[Bag]) -> np.ndarray:
        return np.array([self._row(bag) for bag in bags], np.float64).reshape(-1, len(self.centre))

    def _row(self, bag: Bag) -> np.ndarray:
        if not self.zscore:
            return (bag.features.mean(0, dtype=np.float32) - self.centre) * self.gain
        tiles = (bag.features - self.centre) * self.gain
        tiles -= tiles.mean(1, keepdims=True)
        return (tiles / np.sqrt(tiles.var(1, keepdims=True) + ZSCORE_EPSILON)).mean(0)


@dataclass(frozen=True)
class LinearFit:
    """A fitted `linear`. `weight` is [outputs, width]."""

    network: NetworkSettings
    family: Family
    mean_tile: MeanTile
    weight: np.ndarray
    bias: np.ndarray

    def predict(self, bags: Iterable[Bag]) -> np.ndarray:
        """Return probabilities [bags, classes], or one value or risk a bag."""
        return self.family.predict(self.mean_tile.rows(bags) @ self.weight.T + self.bias)

    def describe(self) -> dict[str, Any]:
        """Return what `Model.restore` needs besides the weights, as JSON."""
        return {"network": self.network.content(), "task": {"kind": self.family.kind, **asdict(self.family)}}

    def weights(self) -> dict[str, np.ndarray]:
        """Return the weights, under the names that a `Model` has for them."""
        return {
            "scaler.mean": self.mean_tile.centre,
            "scaler.gain": self.mean_tile.gain,
            "network.aggregator.head.weight": self.weight,
            "network.aggregator.head.bias": self.bias,
        }


def fit_linear(
    task: Task, cohort: Cohort, split: Split, bags: Bags, network: NetworkSettings, settings: TrainSettings
) -> tuple[LinearFit, dict[str, np.ndarray]]:
    """Return the model, and the outputs that inner models give the patients whom they never saw.

    Those are under `validation` for the split's validation patients, and under `inner` for its training patients.
    Where `network.reads_only_the_mean`, a bag may be given as one row, its mean.
    """
    indices = [*split.train, *split.validation]
    samples = [cohort.samples[index] for index in indices]
    means = np.stack([bag.features.mean(0, dtype=np.float32) for bag in bags.stream(indices)])
    centre, gain = centre_and_gain(means, within=np.zeros_like(means))
    mean_tile = MeanTile(centre, gain if settings.standardise else np.ones_like(gain), network.zscore)
    family = task.objective.fit_family(cohort.classes, samples, settings.balance != "none")
    ridge = fit_ridge(task, family, mean_tile.rows(bags.stream(indices)), samples, settings.seed)
    weight = np.ascontiguousarray(ridge.weights.T, np.float32)
    inner, validation = np.split(family.predict(ridge.held_out), [len(split.train)])
    fit = LinearFit(network, family, mean_tile, weight, ridge.bias.astype(np.float32))
    return fit, {"inner": inner, "validation": validation}
