"""Settings of the evidence that goes with predictions. None of them changes a trained model."""

from pydantic import Field

from wsi_pipeline.stages.settings import StageSettings


class EvidenceSettings(StageSettings):
    coverage: float = Field(0.9, gt=0, lt=1)
