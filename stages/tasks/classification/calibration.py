"""Calibrated probabilities, conformal prediction sets, and the thresholds of every operating point."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.confidence.coarse import LowerBounds
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings

FOLDS = 10
BINS = 10
LARGEST_LOG_SHARPNESS = 7


@dataclass(frozen=True)
class Scaling:
    """calibrated = softmax(sharpness · log p + bias)."""

    sharpness: float
    bias: list[float]

    @classmethod
    def fit(cls, probabilities: np.ndarray, truth: np.ndarray) -> "Scaling":
        """Fit on held-out `probabilities` [rows, classes].

        A bias can change which class is the likeliest, so it is used only if the Bayesian information criterion
        favours it. It usually does where training gave rare classes extra weight, or at another hospital.
        """
        rows, classes = probabilities.shape
        if not rows:
            return cls(1.0, [0.0] * classes)
        plain, plain_cost = _fit_scaling(probabilities, truth, with_bias=False)
        biased, biased_cost = _fit_scaling(probabilities, truth, with_bias=True)
        price = (classes - 1) * max(math.log(rows) / 2, 1)
        return biased if biased_cost + price < plain_cost else plain

    def probabilities(self, raw: np.ndarray) -> np.ndarray:
        from scipy.special import softmax

        return softmax(self.sharpness * _log(raw) + np.array(self.bias), axis=-1)


@dataclass(frozen=True)
class ClassConfidence(Scaling):
    """A scaling, and the calibrated probability from which a class is in the prediction set."""

    threshold: float

    def sets(self, raw: np.ndarray) -> np.ndarray:
        """Return membership [rows, classes]. The likeliest class is always in, so no set is empty."""
        calibrated = self.probabilities(raw)
        return (calibrated >= self.threshold) | (calibrated == calibrated.max(1, keepdims=True))


@dataclass(frozen=True)
class ClassCalibration:
    """All that is kept of a classifier's held-out rows. Every bound is on log odds.

    Attributes:
        truth: Bounds on the calibrated probability of a patient's true class. They give the prediction sets.
        present: For each class, bounds on its raw probability among its own patients. They give sensitivities.
        absent: For each class, bounds on minus that among all other patients. They give specificities.
    """

    scaling: Scaling
    truth: LowerBounds
    present: list[LowerBounds]
    absent: list[LowerBounds]

    @classmethod
    def fit(cls, held_out: Scored, evidence: EvidenceSettings, spare: int = 0) -> "ClassCalibration":
        """Fit on rows that the model was not trained on. The prediction sets get a margin of `spare` patients."""
        present = []
        absent = []
        for index in range(held_out.output.shape[1]):
            is_of_class = held_out.truth == index
            own = held_out.take(is_of_class).one_row_a_patient()
            others = held_out.take(~is_of_class).one_row_a_patient()
            present.append(LowerBounds.fit(log_odds(own.output[:, index]), evidence.sensitivity))
            absent.append(LowerBounds.fit(-log_odds(others.output[:, index]), evidence.specificity))
        truth = LowerBounds.fit(log_odds(_given_to_truth(held_out)), evidence.coverage, spare)
        return cls(Scaling.fit(held_out.output, held_out.truth), truth, present, absent)

    @classmethod
    def restore(cls, fields: Mapping[str, Any]) -> "ClassCalibration":
        """Undo `asdict`."""
        return cls(
            scaling=Scaling(**fields["scaling"]),
            truth=LowerBounds(**fields["truth"]),
            present=[LowerBounds(**bounds) for bounds in fields["present"]],
            absent=[LowerBounds(**bounds) for bounds in fields["absent"]],
        )

    def confidence_at(self, coverage: float) -> ClassConfidence:
        """With too few patients to promise this coverage, only the set of all classes keeps the promise."""
        bound = self.truth.at(coverage)
        threshold = 0.0 if bound is None else probability_of(bound)
        return ClassConfidence(self.scaling.sharpness, self.scaling.bias, threshold)


def _given_to_truth(held_out: Scored) -> np.ndarray:
    """Return the calibrated probability of each patient's true class, from a scaling of other patients.

    A scaling flatters the rows that it was fitted on, so a threshold from those would cover too few new patients.
    """
    patient_of = np.unique(held_out.patients, return_inverse=True)[1]
    fold_of = patient_of % FOLDS
    given = []
    for fold in np.unique(fold_of):
        scaling = Scaling.fit(held_out.output[fold_of != fold], held_out.truth[fold_of != fold])
        rows = held_out.take(fold_of == fold).one_row_a_patient()
        given += scaling.probabilities(rows.output)[np.arange(len(rows.truth)), rows.truth].tolist()
    return np.array(given)


def _fit_scaling(probabilities: np.ndarray, truth: np.ndarray, with_bias: bool) -> tuple[Scaling, float]:
    """Return the likeliest scaling under standard normal priors, and its cost.

    The priors leave the probabilities alone where a few patients, all classified right, say little.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    classes = probabilities.shape[1]
    logs = _log(probabilities)
    one_hot = np.eye(classes)[truth]
    # With a bias, the average row is expected to get the classes' frequencies, however far the outputs have shifted.
    centre = logs.mean(0) if with_bias else np.zeros(classes)
    frequencies = np.log(one_hot.sum(0) + 1) if with_bias else np.zeros(classes)

    def cost(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        sharpened = np.exp(parameters[0]) * (logs - centre)
        calibrated = log_softmax(sharpened + frequencies + parameters[1:], axis=1)
        slopes = np.exp(calibrated) - one_hot
        gradient = np.r_[(slopes * sharpened).sum(), slopes.sum(0)]
        return float((parameters**2).sum() / 2 - (one_hot * calibrated).sum()), gradient + parameters

    bias_bounds = (None, None) if with_bias else (0, 0)
    bounds = [(-LARGEST_LOG_SHARPNESS, LARGEST_LOG_SHARPNESS), *[bias_bounds] * classes]
    best = minimize(cost, np.zeros(classes + 1), method="L-BFGS-B", jac=True, bounds=bounds)
    sharpness = float(np.exp(best.x[0]))
    bias = frequencies + best.x[1:] - sharpness * centre
    return Scaling(sharpness, (bias - bias.mean()).tolist()), float(best.fun)


def log_odds(probabilities: np.ndarray) -> np.ndarray:
    from scipy.special import logit

    return logit(probabilities.clip(1e-300, 1 - 1e-16))


def probability_of(log_odds: float) -> float:
    from scipy.special import expit

    return float(expit(log_odds))


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(min=1e-30))


class Reliability(NamedTuple):
    """For each tenth of the probabilities that has rows: their mean, the share that came true, and their count."""

    stated: np.ndarray
    observed: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, probabilities: np.ndarray, truth: np.ndarray, positive: int | None = None) -> "Reliability":
        """Judge the probability of the `positive` class, or else that of each row's likeliest class."""
        judged = probabilities.argmax(1) if positive is None else np.full(len(truth), positive)
        stated = probabilities[np.arange(len(truth)), judged]
        bins = np.minimum((stated * BINS).astype(int), BINS - 1)
        counts = np.bincount(bins)
        used = counts > 0
        return cls(
            stated=np.bincount(bins, stated)[used] / counts[used],
            observed=np.bincount(bins, truth == judged)[used] / counts[used],
            counts=counts[used],
        )

    @property
    def error(self) -> float:
        """The expected calibration error: the mean gap between what was stated and what was observed."""
        return float(np.average(np.abs(self.stated - self.observed), weights=self.counts))
