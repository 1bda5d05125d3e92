"""`download`."""

from collections.abc import Sequence
from pathlib import Path

from wsi_pipeline.features.plans import find_weights
from wsi_pipeline.settings.config import Config, load_settings


def download(extractor: str | Sequence[str] | None = None, *, config: Config = None) -> list[Path]:
    """Fetch encoders' weights into the Hugging Face cache, for nodes that have no network."""
    return [weights.path for weights in find_weights(load_settings(config, None, {"extractor": extractor}).extract)]
