"""Which encoders run, and how."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from wsi_pipeline.stages.common.settings import Flag, StageSettings


class ExtractSettings(StageSettings):
    """The settings of feature extraction."""

    # An encoder's name and the hash of its weights enter the key of its own feature set.
    outside_key = frozenset({"extractor", "weights", "precision", "compile", "batch_size", "max_damage"})

    extractor: Annotated[tuple[str, ...], Flag("Features", "NAME")] = Field(
        ("resnet50",),
        min_length=1,
        description="The encoder: one that `extractors` lists, timm:NAME or MODULE:FUNCTION.",
    )
    weights: Annotated[tuple[str, ...], Flag("Features", "FILE")] = Field(
        (), description="A local file of weights. With several extractors, NAME=FILE."
    )
    read: Annotated[Literal["exact", "fast"], Flag("Features", "exact|fast")] = Field(
        "exact", description="`fast` reads a coarser level of the pyramid, which gives a different set of features."
    )
    stain: Annotated[Literal["macenko"] | None, Flag("Features", "macenko")] = Field(
        None, description="Normalise each slide's stain, which gives a different set of features."
    )
    colour: Annotated[Literal["icc"] | None, Flag("Features", "icc")] = Field(
        None, description="Convert tiles to sRGB by each slide's ICC profile, which gives a different set of features."
    )
    precision: Annotated[Literal["auto", "float32", "bfloat16", "float16", "int8"], Flag("Features", "TYPE")] = Field(
        "auto", description="auto, float32, bfloat16, float16 or int8. Only int8 gives a different set of features."
    )
    compile: bool = Field(False, description="Compile the encoder with torch.compile, which pays only on long jobs.")
    batch_size: Literal[1, 2, 4, 8, 16, 32, 64, 128] | None = Field(
        None, description="The tiles that are encoded at once. Unset, it is chosen for the device."
    )
    max_damage: float = Field(
        0.05, ge=0, le=1, description="The share of a slide's tiles that may be unreadable before the slide fails."
    )

    def content(self) -> dict[str, Any]:
        """Return what is done to the features. An option that is off does nothing, and so is not listed."""
        content = {name: value for name, value in super().content().items() if value is not None}
        if self.precision == "int8":  # Floating-point precisions give the same features, and int8 moves them.
            content["precision"] = "int8"
        return content

    @field_validator("extractor", "weights", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(str, value if isinstance(value, list | tuple) else [value])))

    @field_validator("batch_size", mode="before")
    @classmethod
    def _as_number(cls, value: Any) -> Any:
        return int(value) if isinstance(value, str) else value
