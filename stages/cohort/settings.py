"""Which columns of the label table to read, and how to divide the cohort."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from wsi_pipeline.stages.settings import Names, Repeated, StageSettings


class LabelSettings(StageSettings):
    """The label table. The slide and patient columns default to slide_id and case_id where present."""

    outside_key: ClassVar[frozenset[str]] = frozenset({"file"})

    file: Path | None = None
    target: str | None = None
    task: str | None = None
    time: str | None = None
    event: str | None = None
    censored: str | None = None
    slide_column: str | None = None
    patient_column: str | None = None
    site_column: str | None = None
    level: Literal["slide", "patient"] | None = None
    covariates: Names = ()
    order: Names = ()
    ignore: Repeated = ()
    where: Repeated = ()
    screen: Repeated = ()

    @model_validator(mode="before")
    @classmethod
    def _several_targets_are_a_screen(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("target"), list | tuple):
            targets = list(dict.fromkeys(values["target"]))
            return values | (
                {"target": None, "screen": targets} if targets[1:] else {"target": next(iter(targets), None)}
            )
        return values

    @property
    def asks_to_train(self) -> bool:
        return bool(self.file or self.target or self.time or self.screen)


class SplitSettings(StageSettings):
    """The folds: drawn here, read from a column of the label table, or read from another tool's files."""

    outside_key: ClassVar[frozenset[str]] = frozenset({"file"})

    folds: int = Field(default=5, ge=2)
    fold_column: str | None = None
    file: Path | None = None
    validation_share: float = Field(default=0.1, ge=0, lt=1)
    allow_patient_overlap: bool = False
