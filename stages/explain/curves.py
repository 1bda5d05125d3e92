"""ROC and precision–recall curves."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.aggregate.metrics import Scored

FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)


def mean_roc(folds: Sequence[Scored], classes: Sequence[int]) -> tuple[np.ndarray, np.ndarray] | None:
    """Average each class's curve against the rest over folds, as the reported AUC does. None if none is defined."""
    curves = []
    for fold in folds:
        for index in classes:
            true, false = _counts(fold.truth == index, fold.output[:, index])
            if true[-1] and false[-1]:
                curves.append(np.interp(FALSE_POSITIVE_RATES, np.r_[0, false / false[-1]], np.r_[0, true / true[-1]]))
    return (np.r_[0, FALSE_POSITIVE_RATES], np.r_[0, np.mean(curves, axis=0)]) if curves else None


def precision_recall(positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return recall and precision at each threshold, from the strictest."""
    true, false = _counts(positive, scores)
    precision = true / (true + false)
    return np.r_[0, true / true[-1]], np.r_[precision[0], precision]


def _counts(positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the true and false positives at each distinct score, falling."""
    level = np.unique(-scores, return_inverse=True)[1]
    return np.bincount(level, positive).cumsum(), np.bincount(level, ~positive).cumsum()
