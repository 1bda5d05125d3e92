"""The scores of regression."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.scoring import Scored, ScoringPart
from wsi_pipeline.stages.evaluate.scores.metrics import patients_of, ratio
from wsi_pipeline.stages.evaluate.sites import shuffle_test
from wsi_pipeline.stages.tasks.regression.outcome import values_of

if TYPE_CHECKING:
    pass


class RegressionScoring(ScoringPart):
    headline = "r2"
    headline_title = "R²"
    limits = MappingProxyType({"r2": (-np.inf, 1), "mae": (0, np.inf)})
    site_metrics = ("r2", "mae")
    chance = 0.0
    effect_name = "Difference"
    effect_is_ratio = False

    def scored(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> Scored:
        return Scored(patients_of(samples), values_of(samples), output)

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        total, errors = weights.sum(axis=1), fold.output - fold.truth
        centre = ratio(weights @ fold.truth, total)
        spread = (weights * (fold.truth - centre[:, None]) ** 2).sum(axis=1)
        # Rounding leaves a constant truth with a tiny spread, so constancy is tested on the values themselves.
        drawn = weights > 0
        varies = np.where(drawn, fold.truth, np.inf).min(axis=1) < np.where(drawn, fold.truth, -np.inf).max(axis=1)
        return {"r2": 1 - ratio(weights @ errors**2, spread * varies), "mae": ratio(weights @ np.abs(errors), total)}

    def site_dependence(self, patients: Sequence[Sample], sites: np.ndarray) -> float | None:
        return shuffle_test(values_of(patients)[None], sites)

    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        from statsmodels.regression.linear_model import OLS

        fitted = OLS(values_of(samples), np.c_[design, np.ones(len(design))]).fit()
        return fitted.params, fitted.bse
