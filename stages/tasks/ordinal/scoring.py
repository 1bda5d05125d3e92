"""The scores of an ordinal target."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.scores.metrics import ratio
from wsi_pipeline.stages.tasks.classification.metrics import call_metrics
from wsi_pipeline.stages.tasks.classification.scoring import ClassificationScoring

if TYPE_CHECKING:
    pass


class OrdinalScoring(ClassificationScoring):
    headline = "kappa"
    headline_title = "Quadratic kappa"
    chance = 0.0
    limits = MappingProxyType({"kappa": (-1, 1)})
    site_metrics = ("kappa", "accuracy")
    effect_name = "Odds ratio of a higher grade"

    def calls(self, output: np.ndarray) -> np.ndarray:
        """The nearest grade to the expected one, which costs least when a miss costs its square."""
        return np.rint(output @ np.arange(output.shape[-1])).astype(int)

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        truth, calls, total = fold.truth, self.calls(fold.output), weights.sum(1)
        by_chance = weights @ (truth**2 + calls**2) - ratio(2 * (weights @ truth) * (weights @ calls), total)
        return {"kappa": 1 - ratio(weights @ (truth - calls) ** 2, by_chance.round(9))} | call_metrics(
            fold, calls, weights
        )

    def contrasts(self, output: np.ndarray, classes: Sequence[str], extras: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return {"": output @ np.arange(len(classes))}

    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        from statsmodels.miscmodels.ordinal_model import OrderedModel

        grades = np.array([classes.index(sample.label) for sample in samples])
        fitted = OrderedModel(grades, design, distr="logit").fit(method="bfgs", disp=False)
        return fitted.params, fitted.bse
