"""The scores of a measurement: R², the mean absolute error and Pearson's correlation."""

from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.scoring import Scored, ScoringPart, score
from wsi_pipeline.stages.evaluate.predictions import Calibration, Confidence, Predictions
from wsi_pipeline.stages.evaluate.scores.metrics import patients_of, ratio
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.evaluate.sites import shuffle_test
from wsi_pipeline.stages.tasks.regression.outcome import values_of


class RegressionScoring(ScoringPart):
    headline = "r2"
    headline_title = "R²"
    chance = 0.0
    limits = MappingProxyType({"r2": (-np.inf, 1), "mae": (0, np.inf)})
    correlations = frozenset({"pearson_r"})
    site_metrics = ("r2", "mae", "pearson_r")
    effect_name = "Difference"
    effect_is_ratio = False

    @property
    def tested(self) -> str:
        """R² also counts a wrong scale against a model, so it can hide a real signal."""
        return "pearson_r"

    def scored(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> Scored:
        return Scored(patients_of(samples), values_of(samples), output)

    def calibrated(self, rows: Scored, confidence: Confidence) -> Scored:
        return replace(rows, output=calibrated_values(rows.output, confidence))

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        errors = fold.output - fold.truth
        truth = _centred(fold.truth, weights)
        output = _centred(fold.output, weights)
        truth_squares = (weights * truth**2).sum(axis=1)
        output_squares = (weights * output**2).sum(axis=1)
        return {
            "r2": 1 - ratio(weights @ errors**2, truth_squares),
            "mae": ratio(weights @ np.abs(errors), weights.sum(axis=1)),
            "pearson_r": ratio((weights * truth * output).sum(axis=1), np.sqrt(truth_squares * output_squares)),
        }

    def calibration_scores(self, predictions: Predictions) -> dict[str, float | None]:
        rows = Scored.pooled(predictions.scored(self))
        return score(self, rows) | {"mean_error": float(np.mean(rows.output - rows.truth))}

    def site_dependence(self, patients: Sequence[Sample], sites: np.ndarray) -> float | None:
        return shuffle_test(values_of(patients)[None], sites)

    def least_squares_targets(self, classes: Sequence[str], samples: Sequence[Sample]) -> np.ndarray:
        return values_of(samples)[None]

    def local_calibration(self, rows: Scored, fold_outputs: np.ndarray, evidence: EvidenceSettings) -> Calibration:
        """A line through the local values. A model that they do not bear out gives everyone their mean."""
        deviations = rows.output - rows.output.mean()
        squares = float(deviations @ deviations)
        slope = max(float(deviations @ rows.truth) / squares, 0.0) if squares else 0.0
        return [{"slope": slope, "intercept": float(rows.truth.mean() - slope * rows.output.mean())}]

    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        from statsmodels.regression.linear_model import OLS

        fitted = OLS(values_of(samples), np.c_[design, np.ones(len(design))]).fit()
        return fitted.params, fitted.bse


def calibrated_values(output: np.ndarray, confidence: Confidence) -> np.ndarray:
    """Return the predictions. They differ from the output only for a model that was calibrated on local patients."""
    if not confidence:
        return output
    return confidence[0]["intercept"] + confidence[0]["slope"] * output


def _centred(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return [resamples, rows] deviations from each resample's mean, which are exactly 0 if its values are equal."""
    drawn = weights > 0
    varies = np.where(drawn, values, np.inf).min(axis=1) < np.where(drawn, values, -np.inf).max(axis=1)
    means = ratio(weights @ values, weights.sum(axis=1))
    return np.where(varies[:, None], values - means[:, None], 0.0)
