"""The records of a trained fold and of a saved model."""

from typing import Any

from wsi_pipeline.features.records import Features
from wsi_pipeline.runner.records import Fields, Json, Sealed
from wsi_pipeline.stages.aggregate.stopping import Epoch
from wsi_pipeline.stages.cohort.samples import Covariate, Level
from wsi_pipeline.stages.evaluate.confidence.recognition import Members
from wsi_pipeline.stages.evaluate.predictions import Confidence

SIGNATURES = "folds/signatures.npy"


class Described(Fields):
    """What a model and its runs both say. `settings` are as they were in the release that trained it."""

    task: str
    level: Level
    classes: list[str]
    features: Features
    settings: dict[str, Json]
    versions: dict[str, str]
    covariates: list[Covariate] = []

    def described(self) -> Json:
        return {name: getattr(self, name) for name in Described.model_fields}


class SavedFold(Fields):
    name: str
    model: Json
    confidence: Confidence
    combiner: Json | None = None


class ModelRecord(Sealed, Described):
    """`trained_on` has the slides' fingerprints. A model of format 1 has no `members`."""

    stored_as = "model"

    folds: list[SavedFold]
    trained_on: list[str]
    members: Members | None = None
    held_out: Json | None = None
    extras: Json = {}


class Learning(Fields):
    """`candidates` has a row for each model that a fold of `auto` or of a search could use."""

    candidates: list[Json] = []
    history: list[Epoch] = []
    best_epoch: int | None = None
    device: str | None = None
    backend: str | None = None


class Fold(Sealed, Learning):
    """In format 1, only its folder said which training it belongs to. A trial that diverged has no `model`."""

    stored_as = "fold"

    model_key: str | None = None
    model: Json
    outputs: dict[str, list[Any]]
