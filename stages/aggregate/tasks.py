"""Tasks: what a network's outputs mean, and their loss. Everything here is fitted on training samples alone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.errors import UsageError


@dataclass(frozen=True)
class Task(ABC):
    """Logits are [samples, outputs] throughout."""

    kind: ClassVar[str]
    couples_samples: ClassVar[bool] = False

    @property
    def outputs(self) -> int:
        return 1

    @abstractmethod
    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        """Return the mean loss."""

    @abstractmethod
    def predict(self, logits: Tensor) -> Tensor:
        """Return probabilities [samples, classes], or one value or risk a sample."""

    def class_index(self, sample: Sample) -> int | None:
        """Return the class that label-aware aggregators train their instance heads on."""
        return None

    def stratum(self, sample: Sample) -> object:
        """Return the group that balanced sampling evens out."""
        return sample.label, sample.event

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}


@dataclass(frozen=True)
class Classification(Task):
    kind = "classification"
    classes: Sequence[str]
    weights: Sequence[float]

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def class_index(self, sample: Sample) -> int:
        return self.classes.index(sample.label)

    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        truth = torch.tensor([self.class_index(sample) for sample in samples], device=logits.device)
        return F.cross_entropy(logits, truth, logits.new_tensor(self.weights), reduction="sum") / len(samples)

    def predict(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)


@dataclass(frozen=True)
class Regression(Task):
    kind = "regression"
    centre: float
    spread: float

    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        values = torch.tensor([sample.value for sample in samples], dtype=torch.float64)
        return F.mse_loss(logits[:, 0], ((values - self.centre) / self.spread).to(logits))

    def predict(self, logits: Tensor) -> Tensor:
        return logits[:, 0].double() * self.spread + self.centre


@dataclass(frozen=True)
class DiscreteSurvival(Task):
    """A hazard for each time bin. Bins are left-closed, and the outer two are unbounded.

    `baseline` holds the training patients' hazards as logits: the network learns departures from them.
    """

    kind = "discrete"
    edges: Sequence[float]
    baseline: Sequence[float]

    @property
    def outputs(self) -> int:
        return len(self.edges) + 1

    def stratum(self, sample: Sample) -> object:
        return int(_time_bins(self.edges, [sample])[0]), sample.event

    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        at_risk, died = (logits.new_tensor(part) for part in _life_table(self.edges, samples))
        hazards = logits + logits.new_tensor(self.baseline)
        return F.binary_cross_entropy_with_logits(hazards, died, at_risk, reduction="sum") / len(samples)

    def predict(self, logits: Tensor) -> Tensor:
        return -F.logsigmoid(-logits - logits.new_tensor(self.baseline)).cumsum(1).exp().sum(1)


@dataclass(frozen=True)
class Cox(Task):
    """The partial likelihood with Breslow ties. It is zero for one patient, so a step needs many."""

    kind = "cox"
    couples_samples = True

    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        risk = logits[:, 0]
        times = torch.tensor([sample.time for sample in samples], dtype=torch.float64, device=risk.device)
        events = torch.tensor([sample.event for sample in samples], device=risk.device)
        gone = times[None, :] < times[events, None]
        risk_sets = risk.expand_as(gone).masked_fill(gone, -torch.inf).logsumexp(1)
        return (risk_sets - risk[events]).sum() / events.sum().clamp(min=1)

    def predict(self, logits: Tensor) -> Tensor:
        return logits[:, 0]


def fit_task(cohort: Cohort, training: Sequence[Sample], settings: TrainSettings) -> Task:
    """Choose the task, and fit its class weights, scale or bins."""
    if cohort.task == "classification":
        counts = np.array([sum(sample.label == name for sample in training) for name in cohort.classes])
        balanced = len(training) / np.count_nonzero(counts) / counts.clip(min=1)
        return Classification(cohort.classes, balanced.tolist() if settings.balance == "loss" else [1.0] * len(counts))
    if cohort.task == "regression":
        values = np.array([sample.value for sample in training], float)
        return Regression(float(values.mean()), float(values.std()) or 1.0)
    event_times = list({sample.patient: sample.time or 0.0 for sample in training if sample.event}.values())
    if not event_times:
        raise UsageError("A fold's training patients have no event. Check --event or --censored, or use fewer --folds.")
    if settings.survival_loss == "cox":
        return Cox()
    edges = np.unique(np.quantile(event_times, np.arange(1, settings.bins) / settings.bins)).tolist()
    at_risk, died = (part.sum(0) for part in _life_table(edges, training))
    return DiscreteSurvival(edges, np.log((died + 0.5) / (at_risk - died + 0.5)).tolist())


def restore_task(description: dict[str, Any]) -> Task:
    """Invert `Task.describe`."""
    kinds: dict[str, Any] = {task.kind: task for task in (Classification, Regression, DiscreteSurvival, Cox)}
    fields = dict(description)
    return kinds[fields.pop("kind")](**fields)


def _time_bins(edges: Sequence[float], samples: Sequence[Sample]) -> np.ndarray:
    return np.searchsorted(edges, np.array([sample.time for sample in samples], float), side="right")


def _life_table(edges: Sequence[float], samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each sample and bin, whether it was at risk there and whether its event fell there."""
    last, bins = _time_bins(edges, samples)[:, None], np.arange(len(edges) + 1)
    events = np.array([sample.event for sample in samples], bool)[:, None]
    return bins <= last, (bins == last) & events
