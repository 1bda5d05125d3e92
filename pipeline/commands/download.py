"""`download`: fetch encoders' weights ahead of a job."""

from collections.abc import Sequence
from pathlib import Path

from wsi_pipeline.features.keys import find_weights
from wsi_pipeline.settings.config import Config, load_settings


def download(extractor: str | Sequence[str] | None = None, *, config: Config = None) -> list[Path]:
    """Fetch encoders' weights into the Hugging Face cache, for nodes that have no network.

    Args:
        extractor: one encoder's name or several. The default is the config file's, or else the default encoder.
        config: config files or recipes.

    Returns:
        The weights' files.
    """
    settings = load_settings(config, None, {"extractor": extractor})
    return [weights.path for weights in find_weights(settings.extract)]
