"""One fold's model: a scaler, an aggregator and a task's objective."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.bags import Bag, centre_and_gain
from wsi_pipeline.stages.aggregate.contract import Output
from wsi_pipeline.stages.aggregate.networks.registry import build_network
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.objective import Objective
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.user_code import UserCode

SCALED_ROWS = 256  # at one time on a CPU, so that a large bag is not copied whole for each step of scaling


def features_on(device: torch.device, bag: Bag) -> Tensor:
    """Return a bag's features on a device. Float16 crosses as it is, and float64, which some lack, as float32."""
    features = torch.as_tensor(bag.features)
    return (features.float() if features.dtype == torch.float64 else features).to(device)


class Scaler(nn.Module):
    """Centres each channel and gives it unit variance, so that one learning rate suits every encoder."""

    mean: Tensor
    gain: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean).mul_(self.gain)

    def fit(self, bags: Iterable[Bag]) -> None:
        """Fit on training bags. Each has equal weight, so that large slides do not dominate."""
        moments = [torch.var_mean(torch.from_numpy(bag.features).float(), 0, correction=0) for bag in bags]
        within, means = (torch.stack(part).numpy() for part in zip(*moments, strict=True))
        centre, gain = centre_and_gain(means, within)
        self.mean.copy_(torch.from_numpy(centre))
        self.gain.copy_(torch.from_numpy(gain))


class Model(nn.Module):
    """All that turns a stored bag into a prediction. `width` is that of the features."""

    def __init__(self, settings: NetworkSettings, objective: Objective, width: int) -> None:
        super().__init__()
        self.settings = settings
        self.objective = objective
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
        kinds = {kind.kind: kind for kind in task.objective.objectives()}
        fields = dict(description["task"])
        objective = kinds[fields.pop("kind")](**fields)
        network = description["network"] | ({"aggregator": code} if code else {})
        model = cls(NetworkSettings(**network), objective, len(weights["scaler.mean"]))
        if "network.floor.share" in weights:
            model.network.blend_with(weights["network.floor.weight"], weights["network.floor.bias"], share=0)
        model.load_state_dict(weights)
        return model.eval()

    def describe(self) -> dict[str, Any]:
        """Return what `restore` needs besides the weights, as JSON."""
        return {"network": self.settings.content(), "task": self.objective.describe()}

    def weights(self) -> dict[str, np.ndarray]:
        """Return a copy of the weights, to be saved."""
        return {name: np.array(tensor.numpy(force=True), order="C") for name, tensor in self.state_dict().items()}

    @property
    def device(self) -> torch.device:
        return self.scaler.mean.device

    def inputs(self, bag: Bag, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor | None]:
        """Return the bag's scaled features and its cells, on the model's device."""
        stored = features_on(self.device, bag)
        if len(stored) <= SCALED_ROWS or not stored.is_cpu:
            features = self.scaler(stored.float()).to(dtype)
        else:
            features = torch.empty_like(stored, dtype=dtype)
            for scaled, rows in zip(features.split(SCALED_ROWS), stored.split(SCALED_ROWS), strict=True):
                scaled.copy_(self.scaler(rows.float()))
        cells = None if bag.cells is None else torch.as_tensor(bag.cells, device=self.device)
        return features, cells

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
        """Return the vector that the head sees of a bag."""
        return self.eval()(bag).embedding.float().cpu().numpy()

    @torch.no_grad()
    def attend(self, bag: Bag) -> tuple[np.ndarray, np.ndarray]:
        """Return one bag's prediction and per-tile attention, from the same pass."""
        output = self.eval()(bag)
        prediction = self.objective.predict(output.logits[None].float().cpu())[0]
        return prediction.double().numpy(), output.attention.cpu().double().numpy()
