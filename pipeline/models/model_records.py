"""The records of a trained fold, of a saved model, and of the patients behind a model."""

from typing import Any

from wsi_pipeline.features.records import Features
from wsi_pipeline.runner.records import Fields, Json, Sealed
from wsi_pipeline.stages.aggregate.stopping import Epoch
from wsi_pipeline.stages.cohort.samples import Covariate, Level
from wsi_pipeline.stages.evaluate.combining import Combiner
from wsi_pipeline.stages.evaluate.confidence.recognition import Members
from wsi_pipeline.stages.evaluate.parts import Calibrations
from wsi_pipeline.stages.evaluate.predictions import Row

MEAN_FEATURES = "folds/signatures.npy"
"""The file of a training run that has each bag's mean feature."""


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
        """Return these fields alone, to make another record with."""
        return {name: getattr(self, name) for name in Described.model_fields}


class SavedFold(Fields):
    """One model of the ensemble: what rebuilds its network, and how that is combined with any covariates."""

    model: Json
    combiner: Combiner | None = None


class CohortFacts(Fields):
    """A cohort in aggregate. Where patients are not known, each slide counts as one."""

    patients: int
    patients_known: bool
    slides: int
    sites: int
    outcomes: str


class TrainingFacts(Fields):
    """What the model card says of the training."""

    cohort: CohortFacts
    folds: int
    scored_on: str  # whom the scores are about
    metrics: dict[str, Json]  # each with its `mean`, its `ci95` and any `p`
    confidence: str  # how well the confidence held, in words
    site_check: Json | None = None  # as in metrics.json


class ExternalFacts(Fields):
    """What the model card says of one held-out cohort. Its fields are like those of `TrainingFacts`."""

    cohort: CohortFacts
    scored_on: str
    metrics: dict[str, Json]


class LocalFacts(Fields):
    """What the model card says of a calibration on local patients."""

    cohort: CohortFacts
    table: list[Row]  # each measure before and after


class Origin(Fields):
    """The patients that a model was trained or calibrated on. It is patient data, and stays in the run.

    Attributes:
        members: Their ids, if those are known.
        fingerprints: Those of their slides' files.
        mean_features: The file, beside this record, that has their slides' mean features.
        weights: Where the encoder's weights lay, if they were a local file.
    """

    members: Members | None
    fingerprints: list[str]
    mean_features: str
    weights: list[str]


class OriginRecord(Sealed, Origin):
    """origin/origin.json in a run."""


class ModelRecord(Sealed, Described):
    """model.json. It holds no row for any patient, no path, and no id of a slide or patient.

    Attributes:
        extras: The operating point or the horizons that it gives unless it is asked for others.
        own_weights: Whether its encoder's weights came from a file that the user gave.
        external: The held-out cohorts by their names, which are the only names of places that it has.
        local: Set once `calibrate` has replaced its calibration.
        origin: Set only by the upgrade of a model that was saved with its patients inside.
    """

    stored_as = "model"

    folds: list[SavedFold]
    calibrations: Calibrations
    extras: Json = {}
    own_weights: bool = False
    training: TrainingFacts | None = None
    external: dict[str, ExternalFacts] = {}
    local: LocalFacts | None = None
    origin: Origin | None = None


class Learning(Fields):
    """How a fold's training went. `candidates` has a row for each model that `auto` or a search could use."""

    candidates: list[Json] = []
    history: list[Epoch] = []
    best_epoch: int | None = None
    floor_share: float | None = None
    device: str | None = None
    backend: str | None = None


class Fold(Sealed, Learning):
    """One trained fold. A trial that diverged has no `model`."""

    stored_as = "fold"

    model_key: str
    model: Json
    outputs: dict[str, list[Any]]
