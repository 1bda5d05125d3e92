"""`status`: how far each slide of an output folder is."""

from typing import Unpack

from wsi_pipeline.features.steps.slide_state import SlideState, folder_states
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.config import Config, Overrides, load_settings
from wsi_pipeline.settings.keyword_types import StatusFlags
from wsi_pipeline.settings.keywords import takes_flags


@takes_flags
def status(*, config: Config = None, settings: Overrides = None, **flags: Unpack[StatusFlags]) -> list[SlideState]:
    """Return each slide's state under the latest job's settings. Imports that stopped or failed are among them."""
    folder = OutputFolder(load_settings(config, settings, flags).out)
    folder.require()
    return folder_states(folder)
