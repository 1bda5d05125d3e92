"""`load_model`: a saved model, for bags that are in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from wsi_pipeline.features.records import Extraction
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.workers.hardware import choose_device
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.stages.aggregate.bags import Bag, join_slides
from wsi_pipeline.stages.cohort.covariates import with_given_covariates
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.user_code import PassedCode
from wsi_pipeline.stages.evaluate.confidence.familiarity import signature
from wsi_pipeline.stages.evaluate.confidence.recognition import seen_by_content
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.extract.store import SlideFeatures


class LoadedModel:
    """The ensemble of a run's folds. Each method takes one bag, as `open_features` gives it.

    `coords` are tiles' corners and `footprint` their side, which is taken from the corners if it is not given. Bare
    arrays do not say which encoder made them: that is yours to get right.
    """

    def __init__(self, saved: SavedModel, device: str) -> None:
        self._saved, self._folds, self.classes = saved, saved.load_ensemble(device), list(saved.record.classes)
        self._reference, self._signatures = saved.reference(), saved.slide_signatures()
        self._evidence = saved.evidence(EvidenceSettings())

    def predict(
        self,
        features: ArrayLike,
        coords: ArrayLike | None = None,
        footprint: int | None = None,
        *,
        covariates: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Return the columns that `wsi-pipeline predict` would write for this bag and any `covariates`."""
        bag, task = self._bag(features, coords, footprint), self._saved.task
        outputs, mean = np.array([fold.predict([bag]) for fold in self._folds]), signature(bag.features)[None]
        distances, seen = self._reference.distances(mean), seen_by_content(self._signatures, mean).tolist()
        known = self._saved.record.covariates
        sample = with_given_covariates(Sample("", (), ""), known, covariates or {})
        part = self._saved.part([sample], outputs, distances, seen, self._evidence)
        note = {"covariate_note": sample.covariate_note} if known else {}
        columns = task.presenting.output_columns(part, self.classes)[0] | {
            name: values[0] for name, values in part.columns.items()
        }
        return columns | note

    def attention(
        self, features: ArrayLike, coords: ArrayLike | None = None, footprint: int | None = None
    ) -> np.ndarray:
        """Return one value for each tile, in the order given: the mean over the folds."""
        bag = self._bag(features, coords, footprint)
        return np.mean([fold.attend(bag)[1] for fold in self._folds], axis=0)

    def embed(self, features: ArrayLike, coords: ArrayLike | None = None, footprint: int | None = None) -> np.ndarray:
        """Return the folds' embeddings side by side."""
        bag = self._bag(features, coords, footprint)
        return np.concatenate([fold.embed(bag) for fold in self._folds])

    def _bag(self, features: ArrayLike, coords: ArrayLike | None, footprint: int | None) -> Bag:
        trained, values = self._saved.record.features, _array(features).astype(np.float32)
        if values.ndim != 2 or not len(values) or values.shape[1] != trained.width or not np.isfinite(values).all():
            raise UsageError(
                f"Give one bag of finite features, [tiles, {trained.width}]. These are {list(values.shape)}."
            )
        if coords is None:
            if self._folds[0].settings.uses_positions and isinstance(trained.identity, Extraction):
                raise UsageError(f"{self._saved.aggregator} was trained with the tiles' positions. Give coords too.")
            return Bag(values)
        corners = _array(coords)
        if corners.shape != (len(values), 2) or (corners % 1).any() or len(np.unique(corners, axis=0)) < len(corners):
            raise UsageError(f"Give each tile its own x and y in whole pixels: coords of shape [{len(values)}, 2].")
        corners = corners.astype(np.int64)
        if not footprint and isinstance(trained.identity, Extraction):  # Our own grids start at the slide's origin.
            footprint = int(np.gcd.reduce(corners.ravel()))
        return join_slides([SlideFeatures(values, corners, int(footprint) if footprint else None)])


def load_model(path: PathLike, *, aggregator: str | type | None = None, device: str = "cpu") -> LoadedModel:
    """Open a model folder, or the run that holds one. A model of your own `aggregator` needs it named or passed."""
    named = PassedCode(aggregator) if isinstance(aggregator, type) else aggregator
    return LoadedModel(SavedModel.open(Path(path).expanduser()).trusting(named), choose_device(device))


def _array(values: Any) -> np.ndarray:
    return values.detach().cpu().double().numpy() if hasattr(values, "detach") else np.asarray(values)
