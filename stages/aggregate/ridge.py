"""A linear model with a ridge penalty, which is chosen by cross-validation among the patients that it is given."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wsi_pipeline.stages.aggregate.family import Family, Loss
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.cohort.splits.stratify import deal_patients
from wsi_pipeline.stages.common.task import Task

INNER_FOLDS = 4
PENALTIES = np.logspace(1, -4, 9)  # for each sample, as multiples of the columns' total variance
CURVATURE = 0.25  # the largest second derivative of a logistic loss
BIAS_PENALTY = 1e-3


@dataclass(frozen=True)
class Ridge:
    """Logits are `rows @ weights + bias`. `held_out` has each sample's from an inner model that never saw it."""

    weights: np.ndarray
    bias: np.ndarray
    held_out: np.ndarray


def fit_ridge(
    task: Task, family: Family, rows: np.ndarray, samples: Sequence[Sample], seed: int = 0, rotated: bool = False
) -> Ridge:
    """Choose the penalty by inner cross-validation, and fit all samples with it.

    Args:
        task: It sorts the samples into balanced inner folds.
        family: The likelihood.
        rows: Standardised values, [samples, columns].
        samples: Each row's outcome and patient.
        seed: That of the inner folds.
        rotated: Whether the columns are already principal components, of these samples or of a few more.
    """
    penalties = PENALTIES * max(float(rows.var(0).sum()), 1e-12)
    fold_of = deal_patients(task, samples, INNER_FOLDS, seed)
    held_out = np.zeros((len(penalties), len(rows), family.outputs))
    losses = np.zeros(len(penalties))
    folds = fold_of.max() + 1
    for fold in range(folds if folds > 1 else 0):  # One patient leaves nobody to hold out.
        inside = np.flatnonzero(fold_of != fold).tolist()
        outside = np.flatnonzero(fold_of == fold).tolist()
        path = _path(rows[inside], family.loss([samples[row] for row in inside]), family.outputs, penalties, rotated)
        held_out_loss = family.loss([samples[row] for row in outside])
        for step, (weights, bias) in enumerate(path):
            held_out[step, outside] = rows[outside] @ weights + bias
            losses[step] += held_out_loss(held_out[step, outside])[0]
    best = int(losses.argmin())
    ((weights, bias),) = _path(rows, family.loss(samples), family.outputs, penalties[best : best + 1], rotated)
    return Ridge(weights, bias, held_out[best])


def _path(
    rows: np.ndarray, loss: Loss, outputs: int, penalties: np.ndarray, rotated: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the weights and bias under each penalty. On scaled principal components, a fit takes few steps."""
    from scipy.optimize import minimize

    if rotated:
        components = rows
        singular = np.linalg.norm(rows, axis=0)
        right = np.eye(rows.shape[1])
    else:
        left, singular, right = np.linalg.svd(rows, full_matrices=False)
        components = left * singular
    design = np.c_[components, np.ones(len(rows))]
    fitted = np.zeros((design.shape[1], outputs))
    path = []

    def cost(flat: np.ndarray, scale: np.ndarray, strength: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(-1, outputs) * scale
        value, slopes = loss(design @ weights)
        gradient = (design.T @ slopes + strength * weights) * scale
        return value + (strength * weights**2).sum() / 2, gradient.ravel()

    for penalty in penalties:
        strength = np.r_[np.full(len(singular), penalty * len(rows)), BIAS_PENALTY][:, None]
        scale = (CURVATURE * np.r_[singular**2, len(rows)][:, None] + strength) ** -0.5
        found = minimize(
            cost, (fitted / scale).ravel(), args=(scale, strength), method="L-BFGS-B", jac=True, options={"gtol": 1e-3}
        )
        fitted = found.x.reshape(-1, outputs) * scale
        path.append((right.T @ fitted[:-1], fitted[-1]))
    return path
