"""`status`."""

from typing import Any

from wsi_pipeline.records.config import Config, Overrides, load_settings
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.steps.slide_state import SlideState, folder_states


def status(*, config: Config = None, settings: Overrides = None, **flags: Any) -> list[SlideState]:
    """Return each slide's state under the latest run's settings."""
    (folder := OutputFolder(load_settings(config, settings, flags).out)).require()
    return folder_states(folder)
