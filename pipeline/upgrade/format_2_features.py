"""From format 2 to format 3: tissue, tiles, stores and the folder's notes on its slides."""

from pathlib import Path

from wsi_pipeline.upgrade.format_2_imports import forget_guessed_scale
from wsi_pipeline.upgrade.old_records import Json, Migration


def notes(root: Path) -> dict[str, Json]:
    """Return the records that the folder lacks, by their paths inside it."""
    return {}


RECORDS: dict[str, Migration] = {"store": forget_guessed_scale}
