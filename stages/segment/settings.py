"""Settings of the segmentation stage."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from wsi_pipeline.stages.common.settings import Flag, Names, StageSettings

# Part of every outline's key. Raise it with any change to the finder or its weights that moves an outline.
FINDER_VERSION = 3

REGION_SETTINGS = frozenset({"include", "exclude", "include_classes", "exclude_classes", "review"})


class SegmentSettings(StageSettings):
    """How tissue is found, and which regions then choose among its tiles. Sizes are physical, so suit every scanner."""

    # Regions change a bag's mask, and never an outline or a feature.
    outside_key: ClassVar[frozenset[str]] = REGION_SETTINGS

    include: Annotated[Path | None, Flag("Regions", "FOLDER")] = Field(
        None, description="Use only the tiles inside the regions in this folder's files."
    )
    exclude: Annotated[Path | None, Flag("Regions", "FOLDER")] = Field(
        None, description="Leave out the tiles that the regions in this folder's files touch."
    )
    include_classes: Annotated[Names, Flag("Regions", "A,B")] = Field(
        (), description="Only regions of these classes count in the `include` folder."
    )
    exclude_classes: Annotated[Names, Flag("Regions", "A,B")] = Field(
        (), description="Only regions of these classes count in the `exclude` folder."
    )
    review: Annotated[bool, Flag("Review")] = Field(
        False, description="Leave out the slides and regions that were excluded in the viewer."
    )
    method: Literal["auto", "all"] = Field("auto", description="`all` takes the whole scanned area, glass included.")
    overview_mpp: float = Field(8.0, gt=0, description="Tissue is found in an overview of this many microns a pixel.")
    remove_artefacts: bool = Field(True, description="Ink, printed marks and coverslip edges are dropped.")
    min_piece_mm2: float = Field(0.01, ge=0, description="Pieces of tissue under this area are dropped.")
    min_hole_mm2: float = Field(0.04, ge=0, description="Holes in tissue under this area are filled, unless inked.")

    @property
    def has_regions(self) -> bool:
        return bool(self.include or self.exclude or self.review)

    @field_validator("include_classes", "exclude_classes")
    @classmethod
    def _as_compared(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({name.strip().casefold() for name in names}))

    @model_validator(mode="after")
    def _classes_have_their_folder(self) -> Self:
        for name in ("include", "exclude"):
            if getattr(self, f"{name}_classes") and not getattr(self, name):
                raise ValueError(f"--{name}-classes chooses among regions, so give their folder with --{name}")
        return self
