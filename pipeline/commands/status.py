"""`status`."""

from typing import Unpack

from wsi_pipeline.commands.keywords import General, spelled_out
from wsi_pipeline.features.steps.slide_state import SlideState, folder_states
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.config import Config, Overrides, load_settings


@spelled_out
def status(*, config: Config = None, settings: Overrides = None, **flags: Unpack[General]) -> list[SlideState]:
    """Return each slide's state under the latest run's settings."""
    (folder := OutputFolder(load_settings(config, settings, flags).out)).require()
    return folder_states(folder)
