"""Which slides are unlike the rest of their cohort, judged by their mean features.

The cohort is summed up by its most ordinary slides, so that several odd ones cannot make each other look usual. Each
slide's distance is from a summary that was made without it.
"""

import numpy as np

from wsi_pipeline.stages.evaluate.confidence.familiarity import Reference

FEWEST_SLIDES = 8
ORDINARY_SHARE = 0.8
MOST_ORDINARY = 1000  # slides that a summary is made from
FOLDS = 5
# The edge is this many robust standard deviations above the median log distance, within these multiples of the median.
DEVIATIONS = 4
EDGE_LIMITS = (2, 3.5)
# The summary forgives much along the directions in which the cohort varies, so the plain distance has an edge too.
PLAIN_EDGE = 5


def outlier_scores(mean_features: np.ndarray) -> np.ndarray:
    """Return each slide's distance from the others. Above 1 is an outlier. In too small a cohort, all are 0."""
    points = mean_features.astype(np.float64)
    offsets = np.abs(points - np.median(points, axis=0))
    if len(points) < FEWEST_SLIDES or not offsets.any():
        return np.zeros(len(points))
    roughly = np.linalg.norm(offsets / (offsets.mean(axis=0) + 0.1 * offsets.mean()), axis=1)
    ordinary = np.flatnonzero(roughly <= np.quantile(roughly, ORDINARY_SHARE))
    ordinary = np.random.default_rng(0).permutation(ordinary)[:MOST_ORDINARY]

    fold_of = np.arange(len(points)) % FOLDS
    distances = np.empty(len(points))
    for fold in range(FOLDS):
        others = points[ordinary[fold_of[ordinary] != fold]]
        distances[fold_of == fold] = Reference.gaussian(others).distances(points[fold_of == fold])

    logs = np.log(distances + 1e-12)
    spread = 1.4826 * np.median(np.abs(logs - np.median(logs)))
    edge = np.exp(np.median(logs)) * np.clip(np.exp(DEVIATIONS * spread), *EDGE_LIMITS)
    return np.maximum(distances / edge, roughly / (PLAIN_EDGE * np.median(roughly) + 1e-12))
