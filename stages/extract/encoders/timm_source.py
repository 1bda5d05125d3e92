"""Where timm keeps a model's weights. Most are at timm/NAME on Hugging Face, but not all."""

import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from wsi_pipeline.stages.common.errors import UsageError


def pretrained_config(model: str) -> Any:
    import timm

    try:
        config = timm.get_pretrained_cfg(model)
    except RuntimeError:  # A known architecture with an unknown tag.
        config = None
    if config is None or not config.tag:
        raise UsageError(f"timm has no pretrained model {model!r}. `timm.list_pretrained()` gives the names.")
    return config


def hub_source(model: str) -> tuple[str, str | None]:
    """Return the repository, and the file if it has an unusual name. A note saves the next run importing timm."""
    from huggingface_hub import constants

    note = Path(constants.HF_ASSETS_CACHE, "wsi-pipeline", f"timm-{version('timm')}", f"{quote(model, safe='')}.json")
    with suppress(OSError, ValueError):
        repo, file = json.loads(note.read_bytes())
        return repo, file
    config = pretrained_config(model)
    if not config.hf_hub_id:
        remedy = f"Download {config.url} and give it" if config.url else "Give a file of your own"
        raise UsageError(f"The weights of timm:{model} are not on Hugging Face. {remedy} with --weights FILE.")
    with suppress(OSError):  # A shared cache may be read-only.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps([config.hf_hub_id, config.hf_hub_filename]))
    return config.hf_hub_id, config.hf_hub_filename
