"""Where a fold's results lie. Checkpoint folders and finished runs share this layout."""

from pathlib import Path

from wsi_pipeline.files import read_record
from wsi_pipeline.folder import OutputFolder


def weights_file(root: Path, fold: int) -> Path:
    return root / "model" / f"fold-{fold}.safetensors"


def result_file(root: Path, fold: int) -> Path:
    return root / "folds" / f"fold-{fold}.json"


def signatures_file(root: Path) -> Path:
    return root / "folds" / "signatures.npy"


def fold_is_done(root: Path, fold: int) -> bool:
    result, weights = read_record(result_file(root, fold)), weights_file(root, fold)
    whole = result and weights.is_file() and weights.stat().st_size == result["weights_bytes"]
    return bool(whole) and (fold > 0 or signatures_file(root).is_file())


def trained_run(folder: OutputFolder, model_key: str, folds: int) -> Path | None:
    """Return a finished run, under any name, that holds these very folds."""
    for path in sorted(folder.runs.glob("*/run.json")):
        record = read_record(path) or {}
        published = path.parent.suffix != ".partial"
        if (
            published
            and record.get("model_key") == model_key
            and all(fold_is_done(path.parent, fold) for fold in range(folds))
        ):
            return path.parent
    return None
