"""Settings of the evidence that goes with predictions. None of them changes a trained model."""

from pydantic import Field

from wsi_pipeline.stages.settings import StageSettings


class EvidenceSettings(StageSettings):
    outside_key = frozenset({"match_ids"})  # Only `predict` reads it, and its key covers what was recognised.

    match_ids: bool = Field(True, description="Take a slide or patient with a training id to be that very one")
    coverage: float = Field(0.9, gt=0, lt=1)
