"""Settings of the evidence that goes with predictions. None of them changes a trained model."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat, model_validator

from wsi_pipeline.stages.common.settings import CommaSeparated, Flag, Repeated, StageSettings


class EvidenceSettings(StageSettings):
    """How sure predictions should be, which further scores to give, and what `predict` checks."""

    # Two steer checks, whose findings keys cover. Of `positives`, each target of a screen gets its one `positive`.
    outside_key = frozenset({"match_ids", "same_tile_width", "positives"})

    match_ids: bool = Field(
        True, description="Have `predict` take a slide or patient with a training id to be that very one."
    )
    same_tile_width: bool = Field(
        False, description="Vouch that imported tiles are as wide in microns as the model's, though not in pixels."
    )
    coverage: Annotated[float, Flag("Confidence", "X")] = Field(
        0.9, gt=0, lt=1, description="The share of patients whose prediction set should hold their true class."
    )
    positive: Annotated[str | None, Flag("Confidence", "CLASS", repeats=True)] = Field(
        None, description="The class to flag, at a chosen sensitivity or specificity. A screen also takes TARGET=CLASS."
    )
    positives: Repeated = Field((), description="The classes to flag in a screen; repeating --positive sets it.")
    sensitivity: Annotated[float | None, Flag("Confidence", "X")] = Field(
        None, gt=0, lt=1, description="The share of the positive class that should be flagged."
    )
    specificity: Annotated[float | None, Flag("Confidence", "X")] = Field(
        None, gt=0, lt=1, description="The share of the other classes that should not be flagged."
    )
    horizons: Annotated[tuple[PositiveFloat, ...], CommaSeparated, Flag("Confidence", "12,60")] = Field(
        (), description="The times at which to give survival probabilities and scores, in the time column's unit."
    )
    subgroups: Annotated[str | None, Flag("Confidence", "COLUMN")] = Field(
        None, description="A column for each of whose values the scores are also given."
    )

    @model_validator(mode="before")
    @classmethod
    def _several_are_for_a_screen(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("positive"), list | tuple):
            return values
        classes = list(dict.fromkeys(values["positive"]))
        if len(classes) > 1:
            return values | {"positive": None, "positives": classes}
        only = next(iter(classes), None)
        return values | {"positive": None if only in ("", "none") else only}
