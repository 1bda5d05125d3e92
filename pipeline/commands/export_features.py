"""`export`: a feature set in another tool's layout."""

from pathlib import Path
from typing import Literal, Unpack

from wsi_pipeline.commands.result import Result
from wsi_pipeline.features.exporting import export_set
from wsi_pipeline.features.feature_set import open_set
from wsi_pipeline.features.linked_sets import require_features
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.config import Config, Overrides, PathLike, load_settings
from wsi_pipeline.settings.keyword_types import ExportFeaturesFlags
from wsi_pipeline.settings.keywords import takes_flags
from wsi_pipeline.stages.common.errors import UsageError


@takes_flags
def export_features(
    folder: PathLike,
    format: Literal["clam", "trident", "stamp"],
    *,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[ExportFeaturesFlags],
) -> Result:
    """Write a feature set in another tool's layout. No file is ever written over.

    Args:
        folder: Where to write. It is refused if it holds other features of the same slides.
        format: The tool whose layout to write.
    """
    if format not in ("clam", "trident", "stamp"):
        raise UsageError(f"--format {format}: choose clam, trident or stamp.")
    chosen = load_settings(config, settings, flags)
    out = OutputFolder(chosen.out)
    require_features(out, chosen.features)
    features = open_set(out, chosen)
    target = Path(folder)
    return Result(target, slides=export_set(features, target, format, chosen.slides.slide_mpp))
