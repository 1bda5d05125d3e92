"""`import`: another tool's features as a feature set."""

from pathlib import Path
from typing import Unpack

from wsi_pipeline.commands.result import Result
from wsi_pipeline.features.importing import Importer, ImportOptions
from wsi_pipeline.runner.folder import checked_name
from wsi_pipeline.runner.job import open_job
from wsi_pipeline.settings.config import Config, Overrides, PathLike, load_settings
from wsi_pipeline.settings.keyword_types import ImportFeaturesFlags
from wsi_pipeline.settings.keywords import shows_flags
from wsi_pipeline.stages.extract.interchange.finding import find_bags


@shows_flags
def import_features(
    folder: PathLike,
    name: str,
    *,
    encoder: str | None = None,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[ImportFeaturesFlags],
) -> Result:
    """Store the features of CLAM, TRIDENT or STAMP, or plain .pt bags, as the feature set `name`."""
    chosen = load_settings(config, settings, flags)
    options = ImportOptions(checked_name(name, "--as"), encoder=encoder, slide_mpp=chosen.slides.slide_mpp)
    files = find_bags(Path(folder))
    with open_job(chosen, "import") as job:
        importer = Importer(job.folder, options)
        states = importer.run(files)
    return Result(job.folder.root, slides=states, features=[importer.path])
