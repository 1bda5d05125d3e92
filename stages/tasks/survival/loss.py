"""The losses for survival: a hazard for each time bin, or one risk under the Cox likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.objective import Objective
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.errors import UsageError


class _Survival(Objective):
    def groups(self, samples: Sequence[Sample]) -> list[int | None]:
        """Set early events against the patients known to have outlived them."""
        middle = np.median([sample.time or 0 for sample in samples])
        groups: list[int | None] = []
        for sample in samples:
            if (sample.time or 0) > middle:
                groups.append(0)
            else:
                groups.append(1 if sample.event else None)
        return groups


@dataclass(frozen=True)
class DiscreteSurvival(_Survival):
    """A hazard for each time bin. Bins are left-closed, and the outer two are unbounded.

    `baseline` holds the training patients' hazards as logits: the network learns departures from them.
    """

    kind = "discrete"
    edges: Sequence[float]
    baseline: Sequence[float]

    @property
    def outputs(self) -> int:
        return len(self.baseline)

    def stratum(self, sample: Sample) -> object:
        return int(_time_bins(self.edges, [sample])[0]), sample.event

    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        at_risk, died = (logits.new_tensor(part) for part in _life_table(self.edges, samples))
        hazards = logits + logits.new_tensor(self.baseline)
        return F.binary_cross_entropy_with_logits(hazards, died, at_risk, reduction="sum") / len(samples)

    def predict(self, logits: Tensor) -> Tensor:
        return -F.logsigmoid(-logits - logits.new_tensor(self.baseline)).cumsum(1).exp().sum(1)

    def penalty(self, logits: Tensor, settings: TrainSettings) -> Tensor:
        # One shift for all time bins lets every event inform it, where a bin alone has a quarter of them.
        return super().penalty(logits, settings) + settings.proportional_pull * logits.var(1).mean()


@dataclass(frozen=True)
class Cox(_Survival):
    """The partial likelihood with Breslow ties. It is zero for one patient, so a step needs many."""

    kind = "cox"
    couples_samples = True

    def window(self, settings: TrainSettings) -> int:
        return settings.cox_window

    def learns_from(self, samples: Sequence[Sample]) -> bool:
        return any(sample.event for sample in samples)

    def stratum(self, sample: Sample) -> object:
        return sample.event

    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        risk = logits[:, 0]
        times = torch.tensor([sample.time for sample in samples], dtype=torch.float64)
        events = torch.tensor([sample.event for sample in samples])
        gone = (times[None, :] < times[events, None]).to(risk.device)  # Not every device has float64.
        risk_sets = risk.expand_as(gone).masked_fill(gone, -torch.inf).logsumexp(1)
        return (risk_sets - risk[events]).sum() / events.sum().clamp(min=1)

    def predict(self, logits: Tensor) -> Tensor:
        return logits[:, 0]


def fit_objective(training: Sequence[Sample], settings: TrainSettings) -> Objective:
    event_times = list({sample.patient: sample.time or 0.0 for sample in training if sample.event}.values())
    if not event_times:
        raise UsageError("A fold's training patients have no event. Check --event or --censored, or use fewer --folds.")
    if settings.survival_loss == "cox":
        return Cox()
    edges = np.unique(np.quantile(event_times, np.arange(1, settings.bins) / settings.bins)).tolist()
    at_risk, died = (part.sum(0) for part in _life_table(edges, training))
    return DiscreteSurvival(edges, np.log((died + 0.5) / (at_risk - died + 0.5)).tolist())


def _time_bins(edges: Sequence[float], samples: Sequence[Sample]) -> np.ndarray:
    return np.searchsorted(edges, np.array([sample.time for sample in samples], float), side="right")


def _life_table(edges: Sequence[float], samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each sample and bin, whether it was at risk there and whether its event fell there."""
    last = _time_bins(edges, samples)[:, None]
    bins = np.arange(len(edges) + 1)
    events = np.array([sample.event for sample in samples], bool)[:, None]
    return bins <= last, (bins == last) & events
