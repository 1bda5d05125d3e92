"""Which columns of the label table to read, and how to divide the cohort."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from wsi_pipeline.stages.common.settings import Names, Repeated, StageSettings


class LabelSettings(StageSettings):
    """The label table. The slide and patient columns default to slide_id and case_id where present."""

    outside_key: ClassVar[frozenset[str]] = frozenset({"file", "exclude_slides"})

    file: Path | None = Field(None, description="The label table.")
    target: str | None = Field(None, description="The column to predict.")
    task: str | None = Field(None, description="classification, ordinal or regression. Unset, a target is classified.")
    time: str | None = Field(
        None, description="The column of survival times. With a,b each row takes the first that has a value."
    )
    event: str | None = Field(None, description="The column in which 1 means that the event happened.")
    censored: str | None = Field(None, description="The column in which 1 means that the event did not happen.")
    slide_column: str | None = Field(None, description="The column of slide ids. Unset, it is slide_id.")
    patient_column: str | None = Field(None, description="The column of patient ids. Unset, it is case_id.")
    site_column: str | None = Field(
        None, description="The column of hospitals. Each is then kept on one side of every fold, and scored by itself."
    )
    level: Literal["slide", "patient"] | None = Field(
        None, description="Whether a bag is one slide or all of a patient's. Unset, it is the patient for survival."
    )
    covariates: Names = Field((), description="Clinical columns to model alone, and together with the slides.")
    order: Names = Field(
        (), description="The grades of an ordinal target, lowest first, where their order is not evident."
    )
    ignore: Repeated = Field((), description="Values of the target to read as missing.")
    where: Repeated = Field((), description="COLUMN=VALUE conditions that a row must meet to be used.")
    exclude_slides: Path | None = Field(
        None, description="A table whose slide_id column lists slides to leave out, such as a review's."
    )
    screen: Repeated = Field((), description="Several targets to train in turn; repeating --target sets it.")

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

    folds: int = Field(default=5, ge=2, description="The number of cross-validation folds to draw.")
    fold_column: str | None = Field(None, description="The column of the label table that gives each row's fold.")
    file: Path | None = Field(None, description="Another tool's split file, or a folder of them.")
    validation_share: float = Field(
        default=0.1,
        ge=0,
        lt=1,
        description="The share of training patients kept for early stopping and calibration.",
    )
    allow_patient_overlap: bool = Field(
        False, description="Accept supplied folds that put a patient on both sides, with a warning."
    )
