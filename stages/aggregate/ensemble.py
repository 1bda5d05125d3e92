"""One fold of `auto`: several trained models, whose outputs are averaged."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.aggregate.contract import Output, output
from wsi_pipeline.stages.aggregate.model import Model, Scaler
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.objective import Objective
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.user_code import UserCode


@dataclass(frozen=True)
class _Averaged(Objective):
    """The objective of an ensemble. Its members' heads may differ, so its "logits" are their finished outputs."""

    kind = "averaged"

    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        raise TypeError("An ensemble's members are trained, and it is not.")

    def predict(self, logits: Tensor) -> Tensor:
        return logits[:, 0] if logits.shape[1] == 1 else logits


class _Average(nn.Module):
    """Runs every member on a bag that is centred on the first member's mean tile, and averages their outputs."""

    def __init__(self, members: Sequence[Model], scales: Sequence[Sequence[float]]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        self._scales = scales

    def forward(self, features: Tensor, cells: Tensor | None = None) -> Output:
        raw = features + self.members[0].scaler.mean
        results = [member.network(member.scaler(raw), cells) for member in self.members]
        # Averaged on the CPU, since not every device has float64.
        outputs = [
            (member.objective.predict(result.logits[None].cpu().double()).flatten() - mean) / scale
            for member, result, (mean, scale) in zip(self.members, results, self._scales, strict=True)
        ]
        attention = torch.stack([result.attention for result in results]).mean(0)
        return output(torch.cat([result.embedding for result in results]), torch.stack(outputs).mean(0), attention)


class Ensemble(Model):
    """Several models as one. Its embedding is its members' side by side, and its attention their mean.

    `scales` has the mean and the scale that are taken off each member's output before they are averaged.
    """

    def __init__(self, settings: NetworkSettings, members: Sequence[Model], scales: Sequence[Sequence[float]]) -> None:
        nn.Module.__init__(self)
        self.settings = settings
        self.objective = _Averaged()
        self.scaler = Scaler(len(members[0].scaler.mean))
        self.scaler.mean.copy_(members[0].scaler.mean)  # Zero is the average tile, as for any model.
        self.network: Any = _Average(members, scales)

    @torch.no_grad()
    def logits(self, bags: Iterable[Bag]) -> Tensor:
        return torch.stack([self(bag).logits for bag in bags])


def restore_model(
    task: Task, description: Mapping[str, Any], weights: Mapping[str, Tensor], code: UserCode | None = None
) -> Model:
    """Rebuild a fold's model. An ensemble's weights are named after their member's number and a slash."""
    if "members" not in description:
        return Model.restore(task, description, weights, code)
    members = []
    for number, member in enumerate(description["members"]):
        prefix = f"{number}/"
        own = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
        members.append(Model.restore(task, member, own))
    return Ensemble(NetworkSettings(**description["network"]), members, description["moves"]).eval()
