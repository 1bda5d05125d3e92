"""What the user knows about a slide that its file does not."""

from pydantic import Field

from wsi_pipeline.stages.settings import StageSettings


class SlideSettings(StageSettings):
    # The fallback enters the keys of the slides that use it. Adding it for one slide redoes no other.
    outside_key = frozenset({"fallback_mpp"})

    slide_mpp: float | None = Field(None, ge=0.05, le=8)
    fallback_mpp: float | None = Field(None, ge=0.1, le=2.5)
