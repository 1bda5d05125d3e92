"""One fold's model: a scaler, an aggregator and a task."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.aggregate.networks.base import Output
from wsi_pipeline.stages.aggregate.networks.registry import build_network
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.scaler import Scaler
from wsi_pipeline.stages.aggregate.tasks import Task, restore_task


class Model(nn.Module):
    def __init__(self, settings: NetworkSettings, task: Task, width: int) -> None:
        super().__init__()
        self.settings, self.task = settings, task
        self.scaler = Scaler(width)
        self.network = build_network(settings, width, task.outputs)

    @classmethod
    def restore(cls, description: dict[str, Any], weights: dict[str, Tensor]) -> "Model":
        """Rebuild a model from `describe()` and `state_dict()`."""
        settings, task = NetworkSettings(**description["network"]), restore_task(description["task"])
        model = cls(settings, task, len(weights["scaler.mean"]))
        model.load_state_dict(weights)
        return model.eval()

    def describe(self) -> dict[str, Any]:
        return {"network": self.settings.content(), "task": self.task.describe()}

    def inputs(self, bag: Bag) -> tuple[Tensor, Tensor | None]:
        """Return the bag on the model's device, scaled. It crosses to a GPU in its stored precision."""
        device = self.scaler.mean.device
        features = self.scaler(torch.from_numpy(bag.features).to(device).float())
        return features, None if bag.cells is None else torch.from_numpy(bag.cells).to(device)

    def forward(self, bag: Bag) -> Output:
        return self.network(*self.inputs(bag))

    @torch.no_grad()
    def logits(self, bags: Iterable[Bag]) -> Tensor:
        """Evaluate bags: [bags, outputs], on the CPU."""
        self.eval()
        rows = [self(bag).logits for bag in bags]
        return torch.stack(rows).float().cpu() if rows else torch.empty(0, self.task.outputs)

    def predict(self, bags: Iterable[Bag]) -> np.ndarray:
        """Return probabilities [bags, classes], or one value or risk a bag."""
        return self.task.predict(self.logits(bags)).double().numpy()

    @torch.no_grad()
    def attend(self, bag: Bag) -> tuple[np.ndarray, np.ndarray]:
        """Return one bag's prediction and per-tile attention, from the same pass."""
        output = self.eval()(bag)
        prediction = self.task.predict(output.logits[None].float().cpu())[0]
        return prediction.double().numpy(), output.attention.double().cpu().numpy()
