"""The size and resolution of tiles."""

from pydantic import Field

from wsi_pipeline.stages.common.settings import StageSettings


class TileSettings(StageSettings):
    size: int = Field(512, ge=32, le=4096, description="The side of a tile, in pixels at the resolution `mpp`.")
    mpp: float = Field(0.5, ge=0.1, le=8, description="The tiles' microns per pixel: 0.5 is ×20, and 0.25 is ×40.")
    min_tissue: float = Field(0.2, gt=0, le=1, description="The share of a tile that must be tissue for it to be kept.")
