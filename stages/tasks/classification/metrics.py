"""AUC, accuracy, balanced accuracy and F1, for every resample at once."""

import numpy as np

from wsi_pipeline.stages.evaluate.metrics import Scored, ratio


def class_metrics(fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
    classes = np.arange(fold.output.shape[1])
    actual, predicted = fold.truth[:, None] == classes, fold.output.argmax(axis=1)[:, None] == classes
    support, calls, hits = weights @ actual, weights @ predicted, weights @ (actual & predicted)
    ranked = classes[1:] if len(classes) == 2 else classes
    return {
        "auc": np.mean([_auc(actual[:, index], fold.output[:, index], weights) for index in ranked], axis=0),
        "accuracy": ratio(hits.sum(axis=1), support.sum(axis=1)),
        "balanced_accuracy": ratio(hits, support).mean(axis=1),
        "f1": ratio(2 * hits, (support + calls) * (support > 0)).mean(axis=1),
    }


def _auc(positive: np.ndarray, output: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = np.flatnonzero(~positive)[np.argsort(output[~positive])]
    negatives_below = np.zeros((len(weights), len(order) + 1))
    np.cumsum(weights[:, order], axis=1, out=negatives_below[:, 1:])
    below, not_above = (np.searchsorted(output[order], output[positive], side) for side in ("left", "right"))
    wins = (weights[:, positive] * (negatives_below[:, below] + negatives_below[:, not_above])).sum(axis=1) / 2
    return ratio(wins, weights[:, positive].sum(axis=1) * negatives_below[:, -1])
