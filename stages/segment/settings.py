"""Settings of the segmentation stage."""

from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from wsi_pipeline.stages.settings import StageSettings


class SegmentSettings(StageSettings):
    """How tissue is found. Sizes are physical, so one value suits every scanner."""

    # A slide's key covers the content of its own region files, not the names of their folders.
    outside_key: ClassVar[frozenset[str]] = frozenset({"include", "exclude"})

    include: Path | None = Field(None, description="Folder of <id>.geojson; only tissue inside these regions is kept")
    exclude: Path | None = Field(None, description="Folder of <id>.geojson; these regions are dropped")
    method: Literal["auto", "all"] = Field("auto", description="'all' takes the whole scanned area as tissue")
    overview_mpp: float = Field(8.0, gt=0, description="Microns per pixel of the overview that is segmented")
    remove_artefacts: bool = Field(True, description="Drop ink, printed marks and coverslip edges")
    min_piece_mm2: float = Field(0.01, ge=0, description="Smaller pieces of tissue are dropped")
    min_hole_mm2: float = Field(0.04, ge=0, description="Smaller holes in tissue are filled")
