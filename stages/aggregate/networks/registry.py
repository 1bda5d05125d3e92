"""From settings to a network."""

from importlib import import_module

from torch import nn

from wsi_pipeline.stages.aggregate.contract import MakeHead, Network
from wsi_pipeline.stages.aggregate.networks.own import class_and_options
from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS, NetworkSettings
from wsi_pipeline.stages.common.errors import UsageError


def build_network(settings: NetworkSettings, in_dim: int, outputs: int, make_head: MakeHead = nn.Linear) -> Network:
    """Build the chosen aggregator for `in_dim` features and `outputs` logits, from torch's global generator."""
    if settings.code:
        return Network(*class_and_options(settings.code, settings), in_dim, outputs, make_head, settings.zscore)
    if settings.aggregator not in AGGREGATORS:
        raise UsageError(f"{settings.aggregator} is no built-in network, and a name alone loads no code.")
    kind = import_module(f"{__package__}.{settings.aggregator}").AGGREGATOR
    return Network(kind, settings.options(), in_dim, outputs, make_head, settings.zscore)
