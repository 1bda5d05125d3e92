"""Every migration of stored data. No code outside this package knows an older format.

Stored data is of two sorts, and each is upgraded in its own way.

- A finished result (tissue, a store, a run, a model) never changes on disk. Its record is upgraded in memory as it is
  opened, by `upgrade_record`. So a model stays usable by whoever shared it, and its checksums stay true.
- A folder's notes, such as which slides each feature set holds, do change. `upgrade_notes` derives today's notes from
  the old ones, and the output folder writes them once, when it is first opened.

A module named after a format takes data of that format to the next. Its `RECORDS` has a function for each kind of
record that changed, under the name that the record's class gives as `stored_as`, and its `notes` returns new files.
Migrations work on plain JSON and write nothing, so they do not depend on today's classes and can be repeated.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.upgrade import format_1, format_2_features, format_2_models
from wsi_pipeline.upgrade.old_records import Json, is_intact

FORMAT = 3
"""The version of every stored format. Raising it takes a migration for what users already have."""

MIGRATIONS = {1: format_1.RECORDS, 2: format_2_features.RECORDS | format_2_models.RECORDS}


class UpgradeError(UsageError):
    """Stored data is intact as far as can be told, and yet cannot be brought to today's format."""


def upgrade_record(kind: str, data: Json, path: Path) -> Json | None:
    """Return an older record in today's format, or None if it is damaged.

    Args:
        kind: the record's `stored_as`.
        data: its JSON, whose `format` is below `FORMAT`.
        path: its file. A migration may read the files beside it.
    """
    if not is_intact(kind, data):
        return None
    with migrating(path):
        for version in range(data["format"], FORMAT):
            if kind in MIGRATIONS[version]:
                data = MIGRATIONS[version][kind](data, path)
    return {name: value for name, value in data.items() if name != "checksum"} | {"format": FORMAT}


def upgrade_notes(root: Path) -> dict[str, Json]:
    """Return the records that an older output folder lacks, by their paths inside it."""
    with migrating(root):
        return format_1.notes(root) | format_2_features.notes(root)


@contextmanager
def migrating(path: Path) -> Iterator[None]:
    """Stop the command if a migration fails. Taking its data for damaged would have it computed again and replaced."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UpgradeError(
            f"{path} is from an earlier release, and cannot be upgraded ({type(error).__name__}: {error}). "
            "It has not been changed. Unless it was edited, this is a fault in wsi-pipeline: please report it."
        ) from error
