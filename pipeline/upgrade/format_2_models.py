"""From format 2 to format 3: folds, runs, models and checkpoints."""

from pathlib import Path

from wsi_pipeline.upgrade.format_2_features import plain_fingerprint, upgrade_features
from wsi_pipeline.upgrade.old_records import Json, Migration


def notes(root: Path) -> dict[str, Json]:
    """Return the records that the folder lacks, by their paths inside it."""
    return {}


def _run(data: Json, path: Path) -> Json:
    return data | {"features": upgrade_features(data["features"])}


def _model(data: Json, path: Path) -> Json:
    return _run(data, path) | {"trained_on": [plain_fingerprint(slide) for slide in data["trained_on"]]}


RECORDS: dict[str, Migration] = {"run": _run, "model": _model}
