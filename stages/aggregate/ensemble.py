"""One fold of `auto`: several trained models, whose outputs are averaged."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.aggregate.contract import Output, output
from wsi_pipeline.stages.aggregate.model import Model
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.objective import Objective
from wsi_pipeline.stages.aggregate.scaler import Scaler
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.user_code import UserCode


@dataclass(frozen=True)
class _Averaged(Objective):
    """Members' heads differ, as Cox's does from hazards by bin. So the logits are the finished outputs."""

    kind = "averaged"

    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        raise TypeError("An ensemble's members are trained, and it is not.")

    def predict(self, logits: Tensor) -> Tensor:
        return logits[:, 0] if logits.shape[1] == 1 else logits


class _Average(nn.Module):
    """Takes features less `centre`. `moves` has the mean and the scale that are taken off each member's output."""

    def __init__(self, members: Sequence[Model], moves: Sequence[Sequence[float]]) -> None:
        super().__init__()
        self.members, self._moves, self._first = nn.ModuleList(members), moves, members[:1]

    def forward(self, features: Tensor, cells: Tensor | None = None) -> Output:
        raw, members = features + self._first[0].scaler.mean, list[Any](self.members)
        results = [member.network(member.scaler(raw), cells) for member in members]
        outputs = [
            (member.objective.predict(result.logits[None].double()).flatten() - centre) / scale
            for member, result, (centre, scale) in zip(members, results, self._moves, strict=True)
        ]
        attention = torch.stack([result.attention for result in results]).mean(0)
        return output(torch.cat([result.embedding for result in results]), torch.stack(outputs).mean(0), attention)


class Ensemble(Model):
    """Its embedding is its members' side by side, and its attention their mean."""

    def __init__(self, settings: NetworkSettings, members: Sequence[Model], moves: Sequence[Sequence[float]]) -> None:
        nn.Module.__init__(self)
        self.settings, self.objective = settings, _Averaged()
        self.scaler = Scaler(len(members[0].scaler.mean))
        self.scaler.mean.copy_(members[0].scaler.mean)  # Zero is the average tile, as for any model.
        self.network: Any = _Average(members, moves)

    @torch.no_grad()
    def logits(self, bags: Iterable[Bag]) -> Tensor:
        return torch.stack([self(bag).logits for bag in bags]).cpu()


def restore_model(
    task: Task, description: Mapping[str, Any], weights: Mapping[str, Tensor], code: UserCode | None = None
) -> Model:
    """Rebuild a fold's model. An ensemble's weights are named after their member's number and a slash."""
    if "members" not in description:
        return Model.restore(task, description, weights, code)
    members = [
        Model.restore(task, each, {k.partition("/")[2]: v for k, v in weights.items() if k.startswith(f"{number}/")})
        for number, each in enumerate(description["members"])
    ]
    return Ensemble(NetworkSettings(**description["network"]), members, description["moves"]).eval()
