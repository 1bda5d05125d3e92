"""Settings of the segmentation stage."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from wsi_pipeline.stages.common.settings import Flag, Names, StageSettings

# Part of every outline's key. Raise it with any change to the finder or its weights that moves an outline.
FINDER_VERSION = 3

# What results that were stored before these settings existed were made with. Keys leave these values out.
AS_FIRST_RELEASED: dict[str, Any] = {"ink_rule": 1, "include_classes": [], "exclude_classes": []}
OF_REGIONS = ("include", "exclude", "include_classes", "exclude_classes")


class SegmentSettings(StageSettings):
    """How tissue is found. Sizes are physical, so one value suits every scanner."""

    # A slide's key covers the content of its own region files, not the names of their folders.
    outside_key: ClassVar[frozenset[str]] = frozenset({"include", "exclude"})

    include: Annotated[Path | None, Flag("Slides", "FOLDER")] = Field(
        None, description="Only tissue inside the regions in this folder's files is kept."
    )
    exclude: Annotated[Path | None, Flag("Slides", "FOLDER")] = Field(
        None, description="Tissue inside the regions in this folder's files is dropped."
    )
    include_classes: Annotated[Names, Flag("Slides", "A,B")] = Field(
        (), description="Only regions of these classes count in the `include` folder."
    )
    exclude_classes: Annotated[Names, Flag("Slides", "A,B")] = Field(
        (), description="Only regions of these classes count in the `exclude` folder."
    )
    method: Literal["auto", "all"] = Field("auto", description="`all` takes the whole scanned area, glass included.")
    ink_rule: Literal[1, 2] = Field(
        2, description="Rule 2 finds ink better; an output folder or a model that used rule 1 keeps it unless you ask."
    )
    overview_mpp: float = Field(8.0, gt=0, description="Tissue is found in an overview of this many microns a pixel.")
    remove_artefacts: bool = Field(True, description="Ink, printed marks and coverslip edges are dropped.")
    min_piece_mm2: float = Field(0.01, ge=0, description="Pieces of tissue under this area are dropped.")
    min_hole_mm2: float = Field(0.04, ge=0, description="Holes in tissue under this area are filled, unless inked.")

    @classmethod
    def as_stored(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Complete the settings that a feature store or a model holds."""
        return AS_FIRST_RELEASED | dict(values)

    def content(self) -> dict[str, Any]:
        return {
            name: value for name, value in super().content().items() if (name, value) not in AS_FIRST_RELEASED.items()
        }

    @field_validator("ink_rule", mode="before")
    @classmethod
    def _as_number(cls, value: Any) -> Any:
        return int(value) if value in ("1", "2") else value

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
