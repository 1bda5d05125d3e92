"""A network that several targets share, in parts from which each target's own model is put together without torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from wsi_pipeline.stages.aggregate.family import Family

Arrays = dict[str, np.ndarray]
OWN_ARRAYS = ("weights", "logits", "floor_logits")


@dataclass
class Head:
    """What one target has of its own.

    Attributes:
        model: The description of its model, as `Model.describe` gives it.
        weights: Its rows of the last layer and, if it has a floor, the floor's.
        logits: The network's, for each part of the fold: a row for each of the target's samples.
        scores: Its headline score on the validation patients, by epoch.
        floor_logits: The floor's. Those of the validation patients are from inner models that never saw them.
        likely_share: The floor's share that the validation patients suggest.
    """

    model: dict[str, Any]
    weights: Arrays
    logits: Arrays
    scores: list[float | None]
    floor_logits: Arrays = field(default_factory=dict)
    likely_share: float = 0.0

    def outputs(self, family: Family, share: float) -> Arrays:
        """Return the outputs for each part of the fold, when the floor has this share."""
        outputs = {}
        for part, rows in self.logits.items():
            logits = rows.astype(np.float64)
            if share:
                logits += share * (self.floor_logits[part] - logits)
            outputs[part] = family.predict(logits)
        return outputs

    def whole_model(self, aggregator: Arrays, share: float) -> Arrays:
        """Return all weights of the target's model, when the floor has this share."""
        floor = {"network.floor.share": np.array(share, np.float32)} if self.floor_logits else {}
        return aggregator | self.weights | floor


class SharedNetwork(NamedTuple):
    """The weights of the scaler and the aggregator, and each target's head."""

    aggregator: Arrays
    heads: list[Head]

    def stored(self) -> tuple[dict[str, Any], Arrays]:
        """Return it as JSON and as arrays. A head's arrays are named NUMBER/FIELD/NAME."""
        arrays = dict(self.aggregator)
        for number, head in enumerate(self.heads):
            for kind in OWN_ARRAYS:
                for name, values in getattr(head, kind).items():
                    arrays[f"{number}/{kind}/{name}"] = np.ascontiguousarray(values)
        heads = [{name: value for name, value in vars(head).items() if name not in OWN_ARRAYS} for head in self.heads]
        return {"heads": heads}, arrays

    @classmethod
    def restored(cls, description: dict[str, Any], arrays: Arrays) -> "SharedNetwork":
        """Undo `stored`."""
        network = cls({}, [Head(**head, weights={}, logits={}) for head in description["heads"]])
        for key, values in arrays.items():
            if "/" in key:
                number, kind, name = key.split("/")
                getattr(network.heads[int(number)], kind)[name] = values
            else:
                network.aggregator[key] = values
        return network
