"""Settings of the evidence that goes with predictions. None of them changes a trained model."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from wsi_pipeline.stages.common.settings import CommaSeparated, StageSettings


class EvidenceSettings(StageSettings):
    outside_key = frozenset({"match_ids"})  # Only `predict` reads it, and its key covers what was recognised.

    match_ids: bool = Field(
        True, description="Have `predict` take a slide or patient with a training id to be that very one."
    )
    coverage: float = Field(
        0.9, gt=0, lt=1, description="The share of patients whose prediction set should hold their true class."
    )
    positive: str | None = Field(None, description="The class to flag, at a chosen sensitivity or specificity.")
    sensitivity: float | None = Field(
        None, gt=0, lt=1, description="The share of the positive class that should be flagged."
    )
    specificity: float | None = Field(
        None, gt=0, lt=1, description="The share of the other classes that should not be flagged."
    )
    horizons: Annotated[tuple[PositiveFloat, ...], CommaSeparated] = Field(
        (), description="The times at which to give survival probabilities and scores, in the time column's unit."
    )
    subgroups: str | None = Field(None, description="A column for each of whose values the scores are also given.")
