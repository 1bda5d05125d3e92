"""Finding the patients behind a saved model. Only the runs that made it know them, so those must be at hand."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from wsi_pipeline.models.model_folder import MODEL_FILE, origin_place, weights_file
from wsi_pipeline.models.model_records import ModelRecord, Origin, OriginRecord
from wsi_pipeline.runner.stored import Place, Stored

MODEL_FOLDERS = ("model", "final")


class FoundOrigin(NamedTuple):
    """An origin, and the stored result that has its file of mean features."""

    record: Origin
    holder: Stored[Any]

    def mean_features(self) -> np.ndarray:
        return safetensors.numpy.load(self.holder.read(self.record.mean_features))["signatures"]


@dataclass(frozen=True)
class Origins:
    """The origins of a model's training and, if it was `calibrated` again, of that. One not at hand is None."""

    training: FoundOrigin | None
    local: FoundOrigin | None
    calibrated: bool

    @property
    def found(self) -> list[FoundOrigin]:
        return [origin for origin in (self.training, self.local) if origin]

    @property
    def complete(self) -> bool:
        """Whether no other patient can be behind the model."""
        return bool(self.training and (self.local or not self.calibrated))

    def of_training(self) -> "Origins":
        return Origins(self.training, None, calibrated=False)

    @classmethod
    def of(cls, model: Stored[ModelRecord], out: Path | None) -> "Origins":
        """Look in the model's own run, in the runs beside that, and in the output folder `out`.

        A model's training is known by its weights. A calibrated model has the local patients behind it as well.
        """
        training = None
        local = None
        calibrated = model.record.local is not None
        for other in _with_same_weights(model, out):
            if other.record.local is None:
                training = training or _origin_of(other)
            elif other.record == model.record:
                local = local or _origin_of(other)
            if training and (local or not calibrated):
                break
        return cls(training, local, calibrated)

    def encoder_weights(self) -> list[str]:
        """Return the local files of weights that the model's features were made with, if they are still there."""
        for origin in self.found:
            if origin.record.weights and all(Path(path).exists() for path in origin.record.weights):
                return origin.record.weights
        return []


def _origin_of(model: Stored[ModelRecord]) -> FoundOrigin | None:
    if model.record.origin:
        return FoundOrigin(model.record.origin, model) if model.is_sound() else None
    run = model.place.root.parent
    stored = origin_place(run).open(OriginRecord)
    return FoundOrigin(stored.record, stored) if stored and stored.is_sound() else None


def _with_same_weights(model: Stored[ModelRecord], out: Path | None) -> Iterator[Stored[ModelRecord]]:
    """Yield the models at hand that have this one's weights. A copy outside any run is one only if it has an origin."""
    if model.record.origin:
        yield model
    own_run = model.place.root.resolve().parent
    runs = [own_run]
    if own_run.parent.name == "runs":
        runs += sorted(own_run.parent.iterdir())
    if out:
        runs += sorted(out.glob("runs/*"))
    weights = _weights(model.record)
    for run in dict.fromkeys(runs):
        for name in MODEL_FOLDERS:
            place = Place(run / name, MODEL_FILE)
            with suppress(OSError):
                # Looking for the text first spares parsing every model of a screen.
                if str(weights[0]).encode() in place.file(MODEL_FILE).read_bytes():
                    other = place.open(ModelRecord)
                    if other and _weights(other.record) == weights:
                        yield other


def _weights(record: ModelRecord) -> list[str | None]:
    return [record.files[weights_file(fold)][1] for fold in range(len(record.folds))]
