"""Scores at a fixed time, with patients weighted by the inverse chance of still being followed."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from wsi_pipeline.stages.common.task.scoring import Scored, Scorer
from wsi_pipeline.stages.evaluate.scores.metrics import ratio, weighted_auc


@dataclass
class AtHorizon(Scorer):
    """Uno's cumulative AUC and Graf's Brier score. The output's columns are the risk and the chance of no event."""

    horizon: float
    limits = MappingProxyType({"brier": (0, 1)})
    output_ndim = 2
    shares = frozenset({"auc"})

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        from scipy.stats import CensoredData, ecdf

        events, beyond = np.asarray(fold.events, bool), fold.truth > self.horizon
        followed = ecdf(CensoredData.right_censored(fold.truth, events)).sf.evaluate(
            np.minimum(fold.truth, self.horizon)
        )
        known = weights * np.divide(events | beyond, followed, out=np.zeros(len(events)), where=followed > 0)
        brier = ratio(known @ (beyond - fold.output[:, 1]) ** 2, weights.sum(1) * beyond.any())
        return {"auc": weighted_auc(~beyond, fold.output[:, 0], known), "brier": brier}

    def fewest(self, folds: Sequence[Scored], metric: str) -> int:
        cases = {
            name
            for fold in folds
            for name in fold.patients[np.asarray(fold.events, bool) & (fold.truth <= self.horizon)]
        }
        return min(len(cases), len({name for fold in folds for name in fold.patients[fold.truth > self.horizon]}))
