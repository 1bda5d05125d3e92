"""What `load_model` returns: a saved model that predicts from arrays of features, in Python."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from wsi_pipeline.features.bags import Mask
from wsi_pipeline.features.masking.masks import min_tissue_of
from wsi_pipeline.features.masking.tile_rules import classified_mask
from wsi_pipeline.features.records import Extraction
from wsi_pipeline.models.prediction.overlap import seen_column
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.console import warn
from wsi_pipeline.stages.aggregate.bags import Bag, join_slides
from wsi_pipeline.stages.cohort.covariates import with_given_covariates
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.evaluate.confidence.familiarity import mean_feature
from wsi_pipeline.stages.evaluate.confidence.recognition import seen_by_content
from wsi_pipeline.stages.evaluate.parts import with_confidence, with_distances
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.extract.store import SlideFeatures


class LoadedModel:
    """The ensemble of a run's folds. Each method takes one bag, as `open_features` gives it.

    `coords` are tiles' corners and `footprint` their side, which is taken from the corners if it is not given. Bare
    arrays do not say which encoder made them: that is yours to get right.

    The model's selection and the patterns that it leaves out are applied to every bag. Focus is not among the
    features, so a model that leaves out blurred tiles needs bags from `open_features(drop_blurred=True)`.
    """

    def __init__(self, saved: SavedModel, device: str) -> None:
        self.classes = list(saved.record.classes)
        self._saved = saved
        self._folds = saved.load_ensemble(device)
        self._reference = saved.reference()
        self._evidence = saved.evidence(EvidenceSettings())
        self._origins = saved.origins(out=None)
        self._own_slides = [origin.mean_features() for origin in self._origins.found]
        for rule in saved.record.features.rules:
            if not rule.classifier:
                warn(f"The model {rule.describe()}, which its features cannot tell. Give it bags that are cut so.")

    def predict(
        self,
        features: ArrayLike,
        coords: ArrayLike | None = None,
        footprint: int | None = None,
        *,
        covariates: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Return the columns that `wsi-pipeline predict` would write for this bag and any `covariates`."""
        saved = self._saved
        bag, _ = self._bag(features, coords, footprint)
        mean = mean_feature(bag.features)[None]
        seen = [any(seen_by_content(slides, mean)[0] for slides in self._own_slides)]
        sample = with_given_covariates(Sample("", (), ""), saved.record.covariates, covariates or {})
        part = saved.uncalibrated_part([sample], np.array([fold.predict([bag]) for fold in self._folds]), seen)
        part = with_confidence(saved.task, part, saved.record.calibrations, self.classes, self._evidence)
        part = with_distances(part, self._reference.distances(mean))
        (row,) = saved.task.presenting.output_columns(part, self.classes)
        row |= {name: value for name, (value,) in part.columns.items()}
        (row["seen_in_training"],) = seen_column(self._origins, seen)
        if saved.record.covariates:
            row["covariate_note"] = sample.covariate_note
        return row

    def attention(
        self, features: ArrayLike, coords: ArrayLike | None = None, footprint: int | None = None
    ) -> np.ndarray:
        """Return one value for each tile, in the order given: the mean over the folds, or NaN if it is left out."""
        bag, kept = self._bag(features, coords, footprint)
        of_kept = np.mean([fold.attend(bag)[1] for fold in self._folds], axis=0)
        attention = np.full(len(kept), np.nan, of_kept.dtype)
        attention[kept] = of_kept
        return attention

    def embed(self, features: ArrayLike, coords: ArrayLike | None = None, footprint: int | None = None) -> np.ndarray:
        """Return the folds' embeddings side by side."""
        bag, _ = self._bag(features, coords, footprint)
        return np.concatenate([fold.embed(bag) for fold in self._folds])

    def _bag(self, features: ArrayLike, coords: ArrayLike | None, footprint: int | None) -> tuple[Bag, Mask]:
        """Return the bag of the tiles that the model's rules keep, and which of those given they are."""
        tiles = self._checked(features, coords, footprint)
        trained = self._saved.record.features
        kept = np.ones(len(tiles.features), bool)
        for rule in trained.rules:
            if rule.classifier:
                kept &= classified_mask(rule, tiles, min_tissue_of(trained))
                if not kept.any():
                    raise UsageError(f"The model {rule.describe()}, and that leaves no tile of this bag.")
        if tiles.coords is None:
            return Bag(tiles.features[kept]), kept
        return join_slides([SlideFeatures(tiles.features[kept], tiles.coords[kept], tiles.footprint)]), kept

    def _checked(self, features: ArrayLike, coords: ArrayLike | None, footprint: int | None) -> SlideFeatures:
        trained = self._saved.record.features
        values = _array(features).astype(np.float32)
        if values.ndim != 2 or not len(values) or values.shape[1] != trained.width or not np.isfinite(values).all():
            raise UsageError(
                f"Give one bag of finite features, [tiles, {trained.width}]. These are {list(values.shape)}."
            )
        if coords is None:
            if self._folds[0].settings.uses_positions and isinstance(trained.identity, Extraction):
                raise UsageError(f"{self._saved.aggregator} was trained with the tiles' positions. Give coords too.")
            return SlideFeatures(values)
        corners = _array(coords)
        if corners.shape != (len(values), 2) or (corners % 1).any() or len(np.unique(corners, axis=0)) < len(corners):
            raise UsageError(f"Give each tile its own x and y in whole pixels: coords of shape [{len(values)}, 2].")
        corners = corners.astype(np.int64)
        if not footprint and isinstance(trained.identity, Extraction):  # Our own grids start at the slide's origin.
            footprint = int(np.gcd.reduce(corners.ravel()))
        return SlideFeatures(values, corners, int(footprint) if footprint else None)


def _array(values: Any) -> np.ndarray:
    return values.detach().cpu().double().numpy() if hasattr(values, "detach") else np.asarray(values)
