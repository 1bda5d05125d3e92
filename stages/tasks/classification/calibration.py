"""Calibrated probabilities and conformal prediction sets."""

import math
from dataclasses import dataclass

import numpy as np

PRIOR_STRENGTH = 1.0
BINS = 10


@dataclass(frozen=True)
class Calibration:
    """calibrated = softmax(sharpness · log p + bias). A class is in the set if it reaches `threshold`."""

    sharpness: float
    bias: list[float]
    threshold: float

    @classmethod
    def fit(cls, probabilities: np.ndarray, truth: np.ndarray, patients: np.ndarray, coverage: float) -> "Calibration":
        """Fit on rows that the model was not trained on, and that will not be judged."""
        sharpness, bias = _fit_scaling(probabilities, truth)
        # One row a patient: two slides of one patient are not two independent draws.
        rows = np.unique(patients, return_index=True)[1]
        given_to_truth = np.sort(cls(sharpness, bias, 0).probabilities(probabilities)[rows, truth[rows]])[::-1]
        rank = math.ceil((len(rows) + 1) * coverage - 1e-9)
        # With too few patients to promise this coverage, only the set of all classes keeps the promise.
        return cls(sharpness, bias, float(given_to_truth[rank - 1]) if rank <= len(rows) else 0.0)

    def probabilities(self, raw: np.ndarray) -> np.ndarray:
        return _softmax(self.sharpness * _log(raw) + np.array(self.bias))

    def sets(self, raw: np.ndarray) -> np.ndarray:
        """Return membership [rows, classes]. The likeliest class is always in, so no set is empty."""
        calibrated = self.probabilities(raw)
        return (calibrated >= self.threshold) | (calibrated == calibrated.max(1, keepdims=True))


def reliability(probabilities: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return mean confidence, accuracy and count in each occupied tenth of the top class's probability."""
    confidence, right = probabilities.max(1), probabilities.argmax(1) == truth
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    counts = np.bincount(bins)
    used = counts > 0
    return (
        np.bincount(bins, confidence)[used] / counts[used],
        np.bincount(bins, right)[used] / counts[used],
        counts[used],
    )


def calibration_error(probabilities: np.ndarray, truth: np.ndarray) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy."""
    confidence, accuracy, counts = reliability(probabilities, truth)
    return float(np.average(np.abs(confidence - accuracy), weights=counts))


def _fit_scaling(probabilities: np.ndarray, truth: np.ndarray) -> tuple[float, list[float]]:
    from scipy.optimize import minimize

    logs, classes = _log(probabilities), probabilities.shape[1]

    def cost(parameters: np.ndarray) -> float:
        calibrated = _softmax(np.exp(parameters[0]) * logs + parameters[1:])
        # The prior leaves the probabilities alone where a few patients, all classified right, say little.
        return float(-_log(calibrated[np.arange(len(truth)), truth]).sum() + PRIOR_STRENGTH * (parameters**2).sum())

    best = minimize(cost, np.zeros(classes + 1), method="L-BFGS-B", bounds=[(-5, 5)] * (classes + 1)).x
    return float(np.exp(best[0])), best[1:].tolist()


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(min=1e-30))


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)
