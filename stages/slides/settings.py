"""What the user knows about a slide that its file does not."""

from typing import Annotated

from pydantic import Field

from wsi_pipeline.stages.common.settings import Flag, StageSettings


class SlideSettings(StageSettings):
    # The fallback enters the keys of the slides that use it. Adding it for one slide redoes no other.
    outside_key = frozenset({"fallback_mpp"})

    slide_mpp: Annotated[float | None, Flag("Slides", "X")] = Field(
        None, ge=0.05, le=8, description="The slides' microns per pixel, whatever their files say."
    )
    fallback_mpp: Annotated[float | None, Flag("Slides", "X")] = Field(
        None, ge=0.1, le=2.5, description="The microns per pixel of slides whose files state no resolution."
    )
