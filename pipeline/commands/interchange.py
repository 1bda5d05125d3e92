"""`import` and `export`: features in other tools' layouts."""

from pathlib import Path
from typing import Literal, Unpack

from wsi_pipeline.commands.result import Result
from wsi_pipeline.features.exporting import export_set
from wsi_pipeline.features.feature_set import open_set
from wsi_pipeline.features.importing import Importer, ImportOptions
from wsi_pipeline.features.linked_sets import require_features
from wsi_pipeline.runner.folder import OutputFolder, checked_name
from wsi_pipeline.runner.job import open_job
from wsi_pipeline.settings.config import Config, Overrides, PathLike, load_settings
from wsi_pipeline.settings.keyword_types import ExportFeaturesFlags, ImportFeaturesFlags
from wsi_pipeline.settings.keywords import takes_flags
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.extract.interchange.finding import find_bags


@takes_flags
def import_features(
    folder: PathLike,
    name: str,
    *,
    encoder: str | None = None,
    tile_microns: float | None = None,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[ImportFeaturesFlags],
) -> Result:
    """Store the features of CLAM, TRIDENT, STAMP or Slideflow, or plain .pt bags, as a feature set.

    Args:
        folder: Any level of the other tool's folder, with one .h5 or .pt file for each slide.
        name: The feature set's name here.
        encoder: What made the features, where the files don't say.
        tile_microns: A tile's side in microns, for STAMP 1's files, which don't state it.
    """
    chosen = load_settings(config, settings, flags)
    options = ImportOptions(
        name=checked_name(name, "--as"), encoder=encoder, slide_mpp=chosen.slides.slide_mpp, tile_microns=tile_microns
    )
    files = find_bags(Path(folder))
    options.check(files)
    with open_job(chosen, "import") as job:
        importer = Importer(job.folder, options, files)
        states = importer.run()
        job.count("Bags", importer.counts, announce=False)
    return Result(job.folder.root, slides=states, features=[importer.path], counts=job.counts)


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
