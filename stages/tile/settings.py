"""The size and resolution of tiles."""

from pydantic import Field

from wsi_pipeline.stages.settings import StageSettings


class TileSettings(StageSettings):
    size: int = Field(512, ge=32, le=4096)
    mpp: float = Field(0.5, ge=0.1, le=8)
    min_tissue: float = Field(0.2, gt=0, le=1)
