"""`import`: another tool's features as a feature set."""

from pathlib import Path
from typing import Unpack

from wsi_pipeline.commands.result import Result
from wsi_pipeline.features.importing import Importer, ImportOptions
from wsi_pipeline.runner.folder import checked_name
from wsi_pipeline.runner.job import open_job
from wsi_pipeline.settings.config import Config, Overrides, PathLike, load_settings
from wsi_pipeline.settings.keyword_types import ImportFeaturesFlags
from wsi_pipeline.settings.keywords import takes_flags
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
