"""The scores of grades. They are those of classes, with quadratic kappa in place of the AUC."""

from collections.abc import Sequence
from types import MappingProxyType

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.predictions import Part
from wsi_pipeline.stages.evaluate.scores.metrics import ratio
from wsi_pipeline.stages.tasks.classification.scoring import ClassificationScoring, call_metrics


class OrdinalScoring(ClassificationScoring):
    headline = "kappa"
    headline_title = "Quadratic kappa"
    chance = 0.0
    limits = MappingProxyType({"kappa": (-1, 1)})
    site_metrics = ("kappa", "accuracy")
    effect_name = "Odds ratio of a higher grade"

    def uncalibrated_calls(self, output: np.ndarray) -> np.ndarray:
        """The nearest grade to the expected one, which moves smoothly from epoch to epoch."""
        return np.rint(output @ np.arange(output.shape[1])).astype(int)

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        truth = fold.truth
        calls = np.asarray(fold.calls)
        observed = weights @ (truth - calls) ** 2
        by_chance = weights @ (truth**2 + calls**2) - ratio(2 * (weights @ truth) * (weights @ calls), weights.sum(1))
        return {"kappa": 1 - ratio(observed, by_chance.round(9))} | call_metrics(fold, weights)

    def least_squares_targets(self, classes: Sequence[str], samples: Sequence[Sample]) -> np.ndarray:
        return np.array([[classes.index(sample.label) for sample in samples]], float)

    def contrasts(self, part: Part, classes: Sequence[str]) -> dict[str, np.ndarray]:
        """The expected grade."""
        return {"": part.output @ np.arange(len(classes))}

    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        from statsmodels.miscmodels.ordinal_model import OrderedModel

        grades = np.array([classes.index(sample.label) for sample in samples])
        fitted = OrderedModel(grades, design, distr="logit").fit(method="bfgs", disp=False)
        return fitted.params, fitted.bse
