"""Which columns of the label table to read, and how to divide the cohort."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from wsi_pipeline.stages.common.settings import Flag, Names, Repeated, StageSettings


class LabelSettings(StageSettings):
    """The label table. The slide and patient columns default to slide_id and case_id where present."""

    outside_key: ClassVar[frozenset[str]] = frozenset({"file", "exclude_slides"})

    file: Annotated[Path | None, Flag("Labels", "FILE", name="labels")] = Field(None, description="The label table.")
    target: Annotated[str | None, Flag("Labels", "COLUMN", repeats=True)] = Field(
        None, description="The column to predict."
    )
    task: Annotated[str | None, Flag("Labels", "TASK")] = Field(
        None, description="classification, ordinal or regression. Unset, a target is classified."
    )
    time: Annotated[str | None, Flag("Labels", "COLUMN")] = Field(
        None, description="The column of survival times. With a,b each row takes the first that has a value."
    )
    event: Annotated[str | None, Flag("Labels", "COLUMN")] = Field(
        None, description="The column in which 1 means that the event happened."
    )
    censored: Annotated[str | None, Flag("Labels", "COLUMN")] = Field(
        None, description="The column in which 1 means that the event did not happen."
    )
    slide_column: Annotated[str | None, Flag("Labels", "COLUMN")] = Field(
        None, description="The column of slide ids. Unset, it is slide_id."
    )
    patient_column: Annotated[str | None, Flag("Labels", "COLUMN")] = Field(
        None, description="The column of patient ids. Unset, it is case_id."
    )
    site_column: Annotated[str | None, Flag("Labels", "COLUMN")] = Field(
        None, description="The column of hospitals. Each is then kept on one side of every fold, and scored by itself."
    )
    level: Annotated[Literal["slide", "patient"] | None, Flag("Labels", "slide|patient")] = Field(
        None, description="Whether a bag is one slide or all of a patient's. Unset, it is the patient for survival."
    )
    covariates: Annotated[Names, Flag("Training", "A,B,C")] = Field(
        (), description="Clinical columns to model alone, and together with the slides."
    )
    order: Annotated[Names, Flag("Labels", "A,B,C")] = Field(
        (), description="The grades of an ordinal target, lowest first, where their order is not evident."
    )
    ignore: Annotated[Repeated, Flag("Labels", "VALUE")] = Field(
        (), description="Values of the target to read as missing."
    )
    where: Annotated[Repeated, Flag("Labels", "COLUMN=VALUE")] = Field(
        (), description="COLUMN=VALUE conditions that a row must meet to be used."
    )
    exclude_slides: Annotated[Path | None, Flag("Labels", "FILE")] = Field(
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

    folds: Annotated[int, Flag("Training", "N")] = Field(
        default=5, ge=2, description="The number of cross-validation folds to draw."
    )
    fold_column: Annotated[str | None, Flag("Training", "COLUMN")] = Field(
        None, description="The column of the label table that gives each row's fold."
    )
    file: Annotated[Path | None, Flag("Training", "PATH", name="splits")] = Field(
        None, description="Another tool's split file, or a folder of them."
    )
    validation_share: float = Field(
        default=0.1,
        ge=0,
        lt=1,
        description="The share of training patients kept for early stopping and calibration.",
    )
    allow_patient_overlap: Annotated[bool, Flag("Training")] = Field(
        False, description="Accept supplied folds that put a patient on both sides, with a warning."
    )
