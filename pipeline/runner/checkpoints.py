"""A training checkpoint: tensors and facts as safetensors, followed by their checksum."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.records import FORMAT, Json, Record, checksum

if TYPE_CHECKING:
    from torch import Tensor

MARK = b"\nchecksum "


class _Facts(Record):
    checksummed = False


def write_checkpoint(path: Path, tensors: "dict[str, Tensor]", facts: Json) -> None:
    import safetensors.torch

    content = safetensors.torch.save(tensors, {"facts": json.dumps(facts | {"format": FORMAT})})
    write_atomic(path, content + MARK + checksum(content).encode())


def read_checkpoint(path: Path) -> "tuple[dict[str, Tensor], Json] | None":
    """Return None if it is absent or damaged. One of format 1 has no checksum."""
    import safetensors.torch

    try:
        content, marked, expected = path.read_bytes().partition(MARK)
        facts = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]["facts"]
        found = _Facts.parse(facts.encode(), path)
        if found and (checksum(content).encode() == expected if marked else found.format == 1):
            return safetensors.torch.load(content), json.loads(facts)
    except (FileNotFoundError, ValueError, KeyError, safetensors.SafetensorError):
        pass
    return None
