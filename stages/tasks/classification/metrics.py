"""AUC, accuracy, balanced accuracy and F1, for every resample at once."""

import numpy as np

from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.scores.metrics import ratio, weighted_auc


def mean_auc(fold: Scored, weights: np.ndarray) -> np.ndarray:
    ranked = range(classes := fold.output.shape[1])[classes == 2 :]
    return np.mean([weighted_auc(fold.truth == index, fold.output[:, index], weights) for index in ranked], axis=0)


def call_metrics(fold: Scored, calls: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    actual, predicted = (column[:, None] == np.arange(fold.output.shape[1]) for column in (fold.truth, calls))
    support, called, hits = weights @ actual, weights @ predicted, weights @ (actual & predicted)
    return {
        "accuracy": ratio(hits.sum(axis=1), support.sum(axis=1)),
        "balanced_accuracy": ratio(hits, support).mean(axis=1),
        "f1": ratio(2 * hits, (support + called) * (support > 0)).mean(axis=1),
    }
