"""From settings to a network."""

from importlib import import_module

from torch import nn

from wsi_pipeline.stages.aggregate.contract import MakeHead, Network
from wsi_pipeline.stages.aggregate.networks.own import class_and_options
from wsi_pipeline.stages.aggregate.networks.settings import ARCHITECTURES, NetworkSettings
from wsi_pipeline.stages.common.errors import UsageError


def built_in_class(name: str) -> type[nn.Module]:
    """Import the class of a row of `ARCHITECTURES`."""
    return getattr(import_module(f"{__package__}.{name}"), ARCHITECTURES[name].class_name)


def build_network(settings: NetworkSettings, in_dim: int, outputs: int, make_head: MakeHead = nn.Linear) -> Network:
    """Build the chosen aggregator for `in_dim` features and `outputs` logits, from torch's global generator."""
    if settings.code:
        return Network(*class_and_options(settings.code, settings), in_dim, outputs, make_head, settings.zscore)
    if settings.aggregator not in ARCHITECTURES:
        raise UsageError(f"{settings.aggregator} is no built-in network, and a name alone loads no code.")
    options = {name: getattr(settings, name) for name in ARCHITECTURES[settings.aggregator].options}
    return Network(built_in_class(settings.aggregator), options, in_dim, outputs, make_head, settings.zscore)
