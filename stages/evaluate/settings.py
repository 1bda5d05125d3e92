"""Settings of the evidence that goes with predictions. None of them changes a trained model."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from wsi_pipeline.stages.settings import CommaSeparated, StageSettings


class EvidenceSettings(StageSettings):
    outside_key = frozenset({"match_ids"})  # Only `predict` reads it, and its key covers what was recognised.

    match_ids: bool = Field(True, description="Take a slide or patient with a training id to be that very one")
    coverage: float = Field(0.9, gt=0, lt=1)
    positive: str | None = None
    sensitivity: float | None = Field(None, gt=0, lt=1)
    specificity: float | None = Field(None, gt=0, lt=1)
    horizons: Annotated[tuple[PositiveFloat, ...], CommaSeparated] = ()
    subgroups: str | None = None
