"""What every stored record shares: a format version, a checksum of itself, and a way up from older formats."""

import hashlib
import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, field_validator

from wsi_pipeline.stages.common.errors import UsageError

FORMAT = 2
"""The version of every stored format. Raising it takes a migration for what users already have."""

Json = dict[str, Any]
"""A record before it is validated, or a part of one that only a stage interprets."""
Files = dict[str, tuple[int | None, str | None]]
"""Each file's size and checksum. Format 1 did not always record them."""


def digest(*parts: Any) -> str:
    """Return a short key of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class Fields(BaseModel):
    model_config = ConfigDict(defer_build=True, protected_namespaces=())


class Record(Fields):
    """`format` is the one that the record was read in. Old files are migrated as they are read, never rewritten."""

    checksummed: ClassVar[bool] = True
    format: int = FORMAT

    @classmethod
    def parse(cls, content: bytes, path: Path) -> Self | None:
        """Return None if the record is damaged."""
        try:
            data = cls._unwrap(json.loads(content))
            if data["format"] > FORMAT:
                raise UsageError(f"{path} has format {data['format']}, from a newer wsi-pipeline. Upgrade to open it.")
            kind = cls._kind_of(data)
            if data["format"] == 1 and "checksum" not in data:
                return kind.model_validate(kind._from_format_1(data, path))
            return None if kind.checksummed and data["checksum"] != kind._checksum(data) else kind.model_validate(data)
        except (ValueError, LookupError, TypeError, AttributeError):
            return None

    def text(self) -> str:
        data = json.loads(self.model_dump_json()) | {"format": FORMAT}
        sealed = {"checksum": self._checksum(data)} if self.checksummed else {}
        return json.dumps(self._wrap(sealed | data))

    @classmethod
    def _checksum(cls, data: Json) -> str:
        """Cover our own fields only: a user may add attributes to a store."""
        return digest({name: data[name] for name in cls.model_fields if name in data})

    @classmethod
    def _kind_of(cls, data: Json) -> Any:
        """Return the subclass that describes this data."""
        return cls

    @classmethod
    def _from_format_1(cls, data: Json, path: Path) -> Json:
        return data

    @classmethod
    def _unwrap(cls, document: Json) -> Json:
        return document

    def _wrap(self, data: Json) -> Json:
        return data


class Sealed(Record):
    """The record of a finished result. The runner fills in `files`."""

    files: Files = {}

    @field_validator("files")
    @classmethod
    def _inside_its_folder(cls, files: Files) -> Files:
        """A model may come from anyone, and its files are read and copied by these names."""
        if any(name.startswith("/") or "/../" in f"/{name}/" for name in files):
            raise ValueError("a file lies outside the result")
        return files

    def vouches_for(self, name: str, content: bytes) -> bool:
        size, expected = self.files[name]
        return size in (None, len(content)) and (expected is None or expected == checksum(content))
