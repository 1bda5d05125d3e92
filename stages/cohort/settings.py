"""Which columns of the label tables to read, and how to divide the cohort."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from wsi_pipeline.stages.common.settings import Flag, Names, Repeated, StageSettings

COLUMN = Flag("Labels", "COLUMN")


class LabelSettings(StageSettings):
    """How the label tables are read."""

    outside_key: ClassVar[frozenset[str]] = frozenset({"file", "exclude_slides", "tasks"})

    file: Annotated[tuple[Path, ...], Flag("Labels", "FILE", name="labels")] = Field(
        (), description="A label table, or FILE.xlsx:SHEET. Several are joined by slide or by patient."
    )
    target: Annotated[str | None, Flag("Labels", "COLUMN", repeats=True)] = Field(
        None,
        description="The column to predict, or COLUMN:TASK. Several, or a pattern such as 'gene_*', make a screen.",
    )
    task: Annotated[str | None, Flag("Labels", "TASK")] = Field(
        None, description="classification, ordinal or regression. Unset, a target is classified."
    )
    time: Annotated[str | None, COLUMN] = Field(
        None, description="The column of survival times, or a,b for the times of events and of last follow-up."
    )
    event: Annotated[str | None, COLUMN] = Field(
        None, description="The column in which 1 means that the event happened."
    )
    censored: Annotated[str | None, COLUMN] = Field(
        None, description="The column in which 1 means that the event did not happen."
    )
    slide_column: Annotated[tuple[str, ...], COLUMN] = Field(
        (), description="The column of slide ids. Unset, it is slide_id."
    )
    patient_column: Annotated[tuple[str, ...], COLUMN] = Field(
        (), description="The column of patient ids. Unset, it is case_id, or an evident one such as patient_id."
    )
    patient_pattern: Annotated[str | None, Flag("Labels", "REGEX")] = Field(
        None, description="Take the patient from each slide's id: the part that this matches, or its first group."
    )
    site_column: Annotated[str | None, COLUMN] = Field(
        None, description="The column of hospitals, which is `site` for TCGA. Folds then keep each whole, and score it."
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
        (), description="A value of the target to read as missing."
    )
    recode: Annotated[Repeated, Flag("Labels", "OLD=NEW")] = Field(
        (), description="Rename a value of the target, or of the event. Values with one new name are merged."
    )
    where: Annotated[Repeated, Flag("Labels", "COLUMN=VALUE")] = Field(
        (), description="A condition that a row must meet to be used. It also takes !=, <, <=, > and >=."
    )
    exclude_slides: Annotated[Path | None, Flag("Labels", "FILE")] = Field(
        None, description="A table whose slide_id column lists slides to leave out."
    )
    screen: Repeated = Field((), description="Several targets to train in turn; repeating --target sets it.")
    tasks: dict[str, str] = Field({}, description="The tasks of a screen's targets; --target COLUMN:TASK sets one.")

    @model_validator(mode="before")
    @classmethod
    def _several_targets_are_a_screen(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("target"), list | tuple):
            return values
        targets = list(dict.fromkeys(values["target"]))
        if len(targets) > 1:
            return values | {"target": None, "screen": targets}
        return values | {"target": next(iter(targets), None)}

    @field_validator("file", "slide_column", "patient_column", mode="before")
    @classmethod
    def _none_one_or_many(cls, value: Any) -> tuple[Any, ...]:
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(dict.fromkeys(item for item in values if str(item).lower() not in ("", "none")))

    @field_validator("patient_pattern")
    @classmethod
    def _is_a_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"this is no regular expression ({error}); '^[^_]+' takes all before a _") from None
        return pattern

    @field_validator("recode")
    @classmethod
    def _are_renamings(cls, renamings: tuple[str, ...]) -> tuple[str, ...]:
        if not all("=" in renaming[1:] for renaming in renamings):
            raise ValueError("write it as OLD=NEW, such as MSI-L=MSS")
        return renamings

    @property
    def asks_to_train(self) -> bool:
        return bool(self.file or self.target or self.time or self.screen)

    @property
    def names_outcome(self) -> bool:
        return bool(self.target or self.screen or self.time or self.event or self.censored)

    @property
    def renamings(self) -> list[tuple[str, str]]:
        """`recode` as pairs of an old and a new name. The old one may hold an equals sign, as `>=50` does."""
        pairs = (renaming.rpartition("=") for renaming in self.recode)
        return [(old.strip(), new.strip()) for old, _, new in pairs]

    def for_target(self, target: str, also_ignored: Sequence[str] = ()) -> Self:
        """Return the settings of one target of a screen."""
        own = {"target": target, "task": self.tasks.get(target, self.task), "ignore": (*self.ignore, *also_ignored)}
        return self.model_copy(update=own | {"screen": (), "tasks": {}})

    def for_sharing(self) -> Self:
        """Return what a model keeps of these settings. Files and the values of conditions may name people or places."""
        columns = (re.split(r"!=|[=<>]", condition)[0].strip() for condition in self.where)
        return self.model_copy(update={"file": (), "exclude_slides": None, "where": tuple(dict.fromkeys(columns))})


class SplitSettings(StageSettings):
    """The folds: drawn here, read from a column of the label table, or read from another tool's files."""

    outside_key: ClassVar[frozenset[str]] = frozenset(
        {"file", "split_seed"}
    )  # The folds that they give are in the key.

    folds: Annotated[int, Flag("Training", "N")] = Field(
        5, ge=2, description="The number of cross-validation folds to draw."
    )
    split_seed: Annotated[int | None, Flag("Training", "N")] = Field(
        None, ge=0, description="The seed of the folds and of their validation patients. Unset, it is --seed."
    )
    fold_column: Annotated[str | None, Flag("Training", "COLUMN")] = Field(
        None, description="The column of the label table that gives each row's fold."
    )
    file: Annotated[Path | None, Flag("Training", "PATH", name="splits")] = Field(
        None, description="A run's name or its splits.csv, or another tool's split file or a folder of them."
    )
    holdout: Annotated[Repeated, Flag("Training", "COLUMN=VALUE")] = Field(
        (), description="A cohort to keep out of all training, and to score with the finished model."
    )
    validation_share: float = Field(
        0.1, ge=0, lt=1, description="The share of training patients kept for early stopping and calibration."
    )
    allow_patient_overlap: Annotated[bool, Flag("Training")] = Field(
        False, description="Accept supplied folds that put a patient on both sides."
    )
