"""A training checkpoint: tensors and facts as safetensors, followed by their checksum."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.records import Json, refuse_newer_format
from wsi_pipeline.stages.common.digests import checksum
from wsi_pipeline.upgrade import FORMAT, upgrade_record
from wsi_pipeline.upgrade.format_1 import is_whole_checkpoint

if TYPE_CHECKING:
    from torch import Tensor

MARK = b"\nchecksum "


def write_checkpoint(path: Path, tensors: "dict[str, Tensor]", facts: Json) -> None:
    import safetensors.torch

    content = safetensors.torch.save(tensors, {"facts": json.dumps(facts | {"format": FORMAT})})
    write_atomic(path, content + MARK + checksum(content).encode())


def read_checkpoint(path: Path) -> "tuple[dict[str, Tensor], Json] | None":
    """Return the tensors and the facts, or None if the checkpoint is absent or damaged."""
    import safetensors.torch

    try:
        content, _, expected = path.read_bytes().partition(MARK)
        header_size = int.from_bytes(content[:8], "little")
        facts = json.loads(json.loads(content[8 : 8 + header_size])["__metadata__"]["facts"])
        if checksum(content).encode() != expected and not is_whole_checkpoint(facts, expected):
            return None
        tensors = safetensors.torch.load(content)
    except (FileNotFoundError, ValueError, KeyError, safetensors.SafetensorError):
        return None
    refuse_newer_format(facts["format"], path)
    if facts["format"] < FORMAT:
        facts = upgrade_record("checkpoint", facts, path)
    return (tensors, facts) if facts else None
