"""Short hashes: a key for JSON values, and a checksum for a file's bytes."""

import hashlib
import json
from typing import Any


def digest(*parts: Any) -> str:
    """Return a short key of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
