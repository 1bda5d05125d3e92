"""Records: the JSON files that describe what is stored. Each has a format version and a checksum of itself."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from wsi_pipeline.stages.common.digests import checksum, digest
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.upgrade import FORMAT, migrating, upgrade_record

Json = dict[str, Any]
"""A record before it is validated, or a part of one that only a stage interprets."""
Files = dict[str, tuple[int | None, str | None]]
"""Each file's size and checksum, where they are known."""


class Fields(BaseModel):
    """A record, or a part of one."""

    model_config = ConfigDict(defer_build=True, protected_namespaces=())


class Record(Fields):
    """The content of one JSON file. Once it is parsed it is in today's format, whichever it was written in."""

    stored_as: ClassVar[str] = ""
    """The name under which the `upgrade` package keeps this kind's migrations. It never changes."""
    checksummed: ClassVar[bool] = True

    format: int = FORMAT

    @classmethod
    def parse(cls, content: bytes, path: Path) -> Self | None:
        """Return the record that `path` holds as `content`, or None if it is damaged."""
        try:
            data = cls._unwrap(json.loads(content))
            version = data["format"]
        except (ValueError, LookupError, TypeError):
            return None
        if not isinstance(version, int):
            return None
        refuse_newer_format(version, path)
        if version < FORMAT:
            return cls._parse_older(data, path)
        try:
            kind = cls._kind_of(data)
        except (LookupError, TypeError):
            return None
        if kind.checksummed and data.get("checksum") != kind._checksum(data):
            return None
        try:
            return kind.model_validate(data)
        except ValidationError:
            return None

    def text(self) -> str:
        """Return the content of its file."""
        data = json.loads(self.model_dump_json())
        if self.checksummed:
            data = {"checksum": self._checksum(data)} | data
        return json.dumps(self._wrap(data))

    @classmethod
    def _parse_older(cls, data: Json, path: Path) -> Self | None:
        upgraded = upgrade_record(cls.stored_as, data, path)
        if upgraded is None:
            return None
        with migrating(path):
            return cls._kind_of(upgraded).model_validate(upgraded)

    @classmethod
    def _checksum(cls, data: Json) -> str:
        """Cover our own fields only: a user may add attributes to a store."""
        return digest({name: data[name] for name in cls.model_fields if name in data})

    @classmethod
    def _kind_of(cls, data: Json) -> Any:
        """Return the subclass that describes this data."""
        return cls

    @classmethod
    def _unwrap(cls, document: Json) -> Json:
        """Return the record's part of a file that has a layout of its own, as a Zarr group's has."""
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
        """Tell whether this is the content that the record lists for the file."""
        size, expected = self.files[name]
        return size in (None, len(content)) and (expected is None or expected == checksum(content))


def refuse_newer_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, from a newer wsi-pipeline. Upgrade to open it.")


def record_text(fields: Json) -> str:
    """Return the file of a record that a migration made, which has no class at hand."""
    data = json.loads(json.dumps(fields)) | {"format": FORMAT}
    return json.dumps({"checksum": digest(data)} | data)
