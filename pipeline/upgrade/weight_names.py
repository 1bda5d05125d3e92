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
    members = {f"{number}/": member for number, member in enumerate(model.get("members", []))}
    return _renamed(members or {"": model}, weights)


def upgrade_checkpoint(model: Json, tensors: Mapping[str, Weight], facts: Json) -> tuple[dict[str, Weight], Json]:
    """Return a checkpoint in today's form. It holds three copies of the model, each under a prefix."""
    copies = dict.fromkeys(("model/", "averaged/", "best/"), model)
    return _renamed(copies, tensors), {"witness_auc": None, "witness_rows": [], "lesion_rows": []} | facts


def _renamed(models: Mapping[str, Json], weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """`models` has the description of the model under each prefix."""
    renamed = {}
    for name, weight in weights.items():
        prefix, network, layer = name.partition("network.")
        if network and prefix in models and _is_the_aggregators(layer, models[prefix]["network"]["aggregator"]):
            name = f"{prefix}network.aggregator.{layer}"
        renamed[name] = weight
    return renamed


def _is_the_aggregators(layer: str, aggregator: str) -> bool:
    if layer.startswith("head."):
        return aggregator in HOLDING_THEIR_HEAD
    return not layer.startswith(("aggregator.", "floor."))
