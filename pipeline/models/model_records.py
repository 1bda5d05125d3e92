"""The records of a trained fold and of a saved model."""

from pathlib import Path
from typing import Any

from wsi_pipeline.features.records import Features
from wsi_pipeline.runner.records import Fields, Files, Json, Sealed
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

    folds: list[SavedFold]
    trained_on: list[str]
    members: Members | None = None
    held_out: Json | None = None
    extras: Json = {}

    @classmethod
    def _from_format_1(cls, data: Json, path: Path) -> Json:
        return data | {"files": {name: (None, sha256[:16]) for name, sha256 in data["files"].items()}}


def format_1_checksums(run: Path) -> Files:
    """Return those of a run's weights, which only its model recorded."""
    path = run / "model" / "model.json"
    model = ModelRecord.parse(path.read_bytes(), path) if path.is_file() else None
    return {f"model/{name}": facts for name, facts in model.files.items()} if model else {}


class Learning(Fields):
    """`candidates` has a row for each model that a fold of `auto` or of a search could use."""

    candidates: list[Json] = []
    history: list[Epoch] = []
    best_epoch: int | None = None
    device: str | None = None
    backend: str | None = None


class Fold(Sealed, Learning):
    """In format 1, only its folder said which training it belongs to. A trial that diverged has no `model`."""

    model_key: str | None = None
    model: Json
    outputs: dict[str, list[Any]]

    @classmethod
    def _from_format_1(cls, data: Json, path: Path) -> Json:
        weights = f"model/{path.stem}.safetensors"
        files = {weights: format_1_checksums(path.parents[1]).get(weights, (data["weights_bytes"], None))}
        return data | {"files": files | ({SIGNATURES: (None, None)} if path.stem == "fold-0" else {})}
