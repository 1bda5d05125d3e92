"""The names of a fold's weights in format 1, which later models also hold where they reused such a fold.

The aggregator's layers were named as the network's own: `network.stem.0.weight` for `network.aggregator.stem.0.weight`.
"""

from collections.abc import Mapping
from typing import TypeVar

from wsi_pipeline.upgrade.old_records import Json

Weight = TypeVar("Weight")
HOLDING_THEIR_HEAD = ("clam", "dsmil", "max")


def upgrade_weight_names(model: Json, weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Return a fold's weights under today's names. `model` is the fold's description of its model."""
    members = {f"{number}/": member for number, member in enumerate(model.get("members", []))} or {"": model}
    renamed = {}
    for name, weight in weights.items():
        member, network, layer = name.partition("network.")
        if network and member in members and _is_the_aggregators(layer, members[member]["network"]["aggregator"]):
            name = f"{member}network.aggregator.{layer}"
        renamed[name] = weight
    return renamed


def _is_the_aggregators(layer: str, aggregator: str) -> bool:
    if layer.startswith("head."):
        return aggregator in HOLDING_THEIR_HEAD
    return not layer.startswith("aggregator.")
