"""One fold's model: a scaler, an aggregator and a task's objective."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.aggregate.contract import Output
from wsi_pipeline.stages.aggregate.networks.registry import build_network
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.objective import Objective
from wsi_pipeline.stages.aggregate.scaler import Scaler
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.user_code import UserCode

SCALED_ROWS = 256  # at one time on a CPU, so that a large bag is not copied whole for each step of scaling


class Model(nn.Module):
    def __init__(self, settings: NetworkSettings, objective: Objective, width: int) -> None:
        super().__init__()
        self.settings, self.objective = settings, objective
        self.scaler = Scaler(width)
        self.network = build_network(settings, width, objective.outputs, objective.make_head)

    @classmethod
    def restore(
        cls,
        task: Task,
        description: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        code: UserCode | None = None,
    ) -> "Model":
        """Rebuild a model from `describe()` and `state_dict()`. A user's aggregator needs its `code`."""
        kinds, fields = {kind.kind: kind for kind in task.objective.objectives()}, dict(description["task"])
        objective = kinds[fields.pop("kind")](**fields)
        network = description["network"] | ({"aggregator": code} if code else {})
        model = cls(NetworkSettings(**network), objective, len(weights["scaler.mean"]))
        model.load_weights(weights)
        return model.eval()

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load a `state_dict()`. Earlier releases named the aggregator's layers as the network's own."""
        own = self.state_dict().keys()
        moved = {name: name.replace("network.", "network.aggregator.", 1) for name in weights if name not in own}
        self.load_state_dict({moved.get(name, name): tensor for name, tensor in weights.items()})

    def describe(self) -> dict[str, Any]:
        return {"network": self.settings.content(), "task": self.objective.describe()}

    def inputs(self, bag: Bag, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor | None]:
        """Return the bag on the model's device, scaled. It crosses to a GPU in its stored precision."""
        device = self.scaler.mean.device
        stored = torch.as_tensor(bag.features, device=device)
        if len(stored) <= SCALED_ROWS or not stored.is_cpu:
            features = self.scaler(stored.float()).to(dtype)
        else:
            features = torch.empty_like(stored, dtype=dtype)
            for scaled, rows in zip(features.split(SCALED_ROWS), stored.split(SCALED_ROWS), strict=True):
                scaled.copy_(self.scaler(rows.float()))
        return features, None if bag.cells is None else torch.as_tensor(bag.cells, device=device)

    def forward(self, bag: Bag) -> Output:
        return self.network(*self.inputs(bag))

    @torch.no_grad()
    def logits(self, bags: Iterable[Bag]) -> Tensor:
        """Evaluate bags: [bags, outputs], on the CPU."""
        self.eval()
        rows = [self(bag).logits for bag in bags]
        return torch.stack(rows).float().cpu() if rows else torch.empty(0, self.objective.outputs)

    def predict(self, bags: Iterable[Bag]) -> np.ndarray:
        """Return probabilities [bags, classes], or one value or risk a bag."""
        return self.objective.predict(self.logits(bags)).double().numpy()

    @torch.no_grad()
    def embed(self, bag: Bag) -> np.ndarray:
        return self.eval()(bag).embedding.float().cpu().numpy()

    @torch.no_grad()
    def attend(self, bag: Bag) -> tuple[np.ndarray, np.ndarray]:
        """Return one bag's prediction and per-tile attention, from the same pass."""
        output = self.eval()(bag)
        prediction = self.objective.predict(output.logits[None].float().cpu())[0]
        return prediction.double().numpy(), output.attention.double().cpu().numpy()
