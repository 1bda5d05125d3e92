"""From settings to a network.

To add an aggregator, write the module `NAME.py` with an `Aggregator` that it binds to
`NETWORK`, and add NAME's row to `settings.SETTINGS_USED`.
"""

from importlib import import_module

from wsi_pipeline.stages.aggregate.networks.base import Aggregator
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings


def build_network(settings: NetworkSettings, in_dim: int, outputs: int) -> Aggregator:
    """Build the chosen aggregator for `in_dim` features and `outputs` logits, from torch's global generator."""
    return import_module(f"{__package__}.{settings.aggregator}").NETWORK(settings, in_dim, outputs)
