"""The size and resolution of tiles."""

from typing import Annotated, Any

from pydantic import Field

from wsi_pipeline.stages.common.settings import Flag, StageSettings


class TileSettings(StageSettings):
    """How tissue is cut into tiles."""

    size: Annotated[int, Flag("Slides", "PIXELS", name="tile_size")] = Field(
        512, ge=32, le=4096, description="The side of a tile, in pixels at --mpp."
    )
    mpp: Annotated[float, Flag("Slides", "X")] = Field(
        0.5, ge=0.1, le=8, description="The tiles' microns per pixel: 0.5 is ×20, and 0.25 is ×40."
    )
    overlap: Annotated[float, Flag("Slides", "SHARE", name="tile_overlap")] = Field(
        0, ge=0, le=0.9, description="How far neighbouring tiles overlap: 0.5 gives smooth maps, and 4 times the tiles."
    )
    min_tissue: float = Field(0.2, gt=0, le=1, description="The share of a tile that must be tissue for it to be kept.")

    def content(self) -> dict[str, Any]:
        """Return how the tiles are laid. An overlap of 0 does nothing, and so is not listed."""
        return {name: value for name, value in super().content().items() if name != "overlap" or value}
