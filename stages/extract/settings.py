"""Which encoders run, and how."""

from typing import Any, Literal

from pydantic import Field, field_validator

from wsi_pipeline.stages.settings import StageSettings


class ExtractSettings(StageSettings):
    # An encoder's name and the hash of its weights enter the key of its own feature set.
    outside_key = frozenset({"extractor", "weights", "precision", "compile", "batch_size", "max_damage"})

    extractor: tuple[str, ...] = Field(("resnet50",), min_length=1)
    weights: tuple[str, ...] = ()
    read: Literal["exact", "fast"] = "exact"
    stain: Literal["macenko"] | None = None
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    compile: bool = False
    batch_size: Literal[1, 2, 4, 8, 16, 32, 64, 128] | None = None
    max_damage: float = Field(0.05, ge=0, le=1)

    def content(self) -> dict[str, Any]:
        """Floating-point precisions give the same features. int8 moves them, and so makes a set of its own."""
        content = {name: value for name, value in super().content().items() if value is not None}
        return content | ({"precision": "int8"} if self.precision == "int8" else {})

    @field_validator("extractor", "weights", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(str, value if isinstance(value, list | tuple) else [value])))

    @field_validator("batch_size", mode="before")
    @classmethod
    def _as_number(cls, value: Any) -> Any:
        return int(value) if isinstance(value, str) else value
