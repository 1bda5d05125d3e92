"""Scores of held-out predictions, with bootstrap intervals over patients.

Each metric takes a matrix of weights, one row for each resample, so that a row of ones gives the plain
score and a whole bootstrap is a few array operations. NaN marks an undefined score until it leaves as None.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wsi_pipeline.stages.aggregate.cohort.samples import TaskName

HEADLINE: dict[TaskName, str] = {"classification": "auc", "regression": "r2", "survival": "c_index"}
RISK_TIE = 1e-8
EVENTS_PER_BLOCK = 512  # bounds the memory of the C-index's table of pairs


@dataclass(frozen=True)
class Scored:
    """One fold's held-out rows.

    `truth` is a class index, a value or a time; `output` is [n, classes] probabilities, [n] values or [n] risks.
    """

    patients: np.ndarray
    truth: np.ndarray
    output: np.ndarray
    events: np.ndarray | None = None


def score(task: TaskName, fold: Scored) -> dict[str, float | None]:
    """Score one fold. Survival is scored by patient, on the mean risk of a patient's rows."""
    fold = _prepared(task, fold)
    scores = _METRICS[task](fold, np.ones((1, len(fold.truth))))
    return {name: _defined(values[0]) for name, values in scores.items()}


def summarise(task: TaskName, folds: Sequence[Scored], seed: int = 0, draws: int = 1000) -> dict[str, dict[str, Any]]:
    """Return each metric's value by fold, their mean and sample deviation, and the mean's 95% interval."""
    summary = {}
    for name, scores in _resampled(task, folds, seed, draws).items():
        means = _mean_over_folds(scores)
        defined = scores[~np.isnan(scores[:, 0]), 0]
        summary[name] = {
            "mean": _defined(means[0]),
            "std": float(defined.std(ddof=1)) if len(defined) > 1 else None,
            "folds": [_defined(value) for value in scores[:, 0]],
            "ci95": _interval(means[1:]),
        }
    return summary


def paired_difference(
    task: TaskName, a: Sequence[Scored], b: Sequence[Scored], seed: int = 0, draws: int = 1000
) -> dict[str, dict[str, Any]]:
    """Return the mean of a minus b over the same folds, its 95% interval and a two-sided bootstrap p-value."""
    if [_rows(fold) for fold in a] != [_rows(fold) for fold in b]:
        raise ValueError("A paired comparison needs the same patients and truth in each fold.")
    first, second = (_resampled(task, folds, seed, draws) for folds in (a, b))
    differences = {}
    for name in first:
        means = _mean_over_folds(first[name] - second[name])
        drawn = means[1:][~np.isnan(means[1:])].round(12)  # rounding error must not give a tie a sign
        tail = int(min((drawn <= 0).sum(), (drawn >= 0).sum()))
        differences[name] = {
            "mean": _defined(means[0]),
            "ci95": _interval(drawn),
            "p": min(1.0, 2 * (tail + 1) / (len(drawn) + 1)) if len(drawn) else None,
        }
    return differences


def _rows(fold: Scored) -> list[tuple[str, float]]:
    return sorted(zip(np.asarray(fold.patients).tolist(), np.asarray(fold.truth).tolist(), strict=True))


def _prepared(task: TaskName, fold: Scored) -> Scored:
    patients = np.asarray(fold.patients, dtype=str)
    truth, output = np.asarray(fold.truth, dtype=float), np.asarray(fold.output, dtype=float)
    dimensions = 2 if task == "classification" else 1
    if not len(patients) or truth.shape != patients.shape or len(output) != len(truth) or output.ndim != dimensions:
        raise ValueError(f"Cannot score {task}: {len(patients)} rows, truth {truth.shape}, output {output.shape}.")
    if not (np.isfinite(truth).all() and np.isfinite(output).all()):
        raise ValueError("Cannot score values that are not finite.")
    if task == "classification" and not np.isin(truth, np.arange(output.shape[1])).all():
        raise ValueError(f"Cannot score a truth that is not one of the {output.shape[1]} class indices.")
    if task != "survival":
        return Scored(patients, truth, output)

    if fold.events is None:
        raise ValueError("Cannot score survival without events.")
    events = np.asarray(fold.events, dtype=bool)
    names, first, owner = np.unique(patients, return_index=True, return_inverse=True)
    if (truth != truth[first][owner]).any() or (events != events[first][owner]).any():
        raise ValueError("Cannot score a patient whose rows disagree on time or event.")
    return Scored(names, truth[first], np.bincount(owner, output) / np.bincount(owner), events[first])


def _resampled(task: TaskName, folds: Sequence[Scored], seed: int, draws: int) -> dict[str, np.ndarray]:
    """Return [folds, 1 + draws] scores for each metric: the plain score, then the resamples.

    All folds share each resample, so a patient tested in many folds still counts as one patient.
    """
    folds = [_prepared(task, fold) for fold in folds]
    patients = np.unique(np.concatenate([fold.patients for fold in folds]))
    random = np.random.default_rng(abs(seed))
    counts = np.ones((1 + draws, len(patients)), dtype=np.uint8)
    for row in counts[1:]:
        row[:] = np.bincount(random.integers(len(patients), size=len(patients)), minlength=len(patients))
    scores = [_METRICS[task](fold, counts[:, np.searchsorted(patients, fold.patients)].astype(float)) for fold in folds]
    return {name: np.stack([fold[name] for fold in scores]) for name in scores[0]}


def _mean_over_folds(scores: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(scores, axis=0), (~np.isnan(scores)).sum(axis=0))


def _interval(values: np.ndarray) -> list[float] | None:
    values = values[~np.isnan(values)]
    return np.percentile(values, [2.5, 97.5]).tolist() if len(values) else None


def _defined(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom > 0)


def _classification(fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
    classes = np.arange(fold.output.shape[1])
    actual, predicted = fold.truth[:, None] == classes, fold.output.argmax(axis=1)[:, None] == classes
    support, calls, hits = weights @ actual, weights @ predicted, weights @ (actual & predicted)
    ranked = classes[1:] if len(classes) == 2 else classes
    return {
        "auc": np.mean([_auc(actual[:, index], fold.output[:, index], weights) for index in ranked], axis=0),
        "accuracy": _ratio(hits.sum(axis=1), support.sum(axis=1)),
        "balanced_accuracy": _ratio(hits, support).mean(axis=1),
        "f1": _ratio(2 * hits, (support + calls) * (support > 0)).mean(axis=1),
    }


def _auc(positive: np.ndarray, output: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = np.flatnonzero(~positive)[np.argsort(output[~positive])]
    negatives_below = np.zeros((len(weights), len(order) + 1))
    np.cumsum(weights[:, order], axis=1, out=negatives_below[:, 1:])
    below, not_above = (np.searchsorted(output[order], output[positive], side) for side in ("left", "right"))
    wins = (weights[:, positive] * (negatives_below[:, below] + negatives_below[:, not_above])).sum(axis=1) / 2
    return _ratio(wins, weights[:, positive].sum(axis=1) * negatives_below[:, -1])


def _regression(fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
    total, errors = weights.sum(axis=1), fold.output - fold.truth
    centre = _ratio(weights @ fold.truth, total)
    spread = (weights * (fold.truth - centre[:, None]) ** 2).sum(axis=1)
    # Rounding leaves a constant truth with a tiny spread, so constancy is tested on the values themselves.
    drawn = weights > 0
    varies = np.where(drawn, fold.truth, np.inf).min(axis=1) < np.where(drawn, fold.truth, -np.inf).max(axis=1)
    return {"r2": 1 - _ratio(weights @ errors**2, spread * varies), "mae": _ratio(weights @ np.abs(errors), total)}


def _survival(fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Harrell's index. An event pairs with every later patient, and with those censored at its own time."""
    times, risks, events = fold.truth, fold.output, np.asarray(fold.events)
    counts = weights.astype(np.float32)  # sums of halves stay exact up to eight million patients
    concordant, comparable = np.zeros(len(weights)), np.zeros(len(weights))
    with_event = np.flatnonzero(events)
    for start in range(0, len(with_event), EVENTS_PER_BLOCK):
        block = with_event[start : start + EVENTS_PER_BLOCK]
        pairs = (times[:, None] > times[block]) | ((times[:, None] == times[block]) & ~events[:, None])
        lead = risks[block] - risks[:, None]
        credit = pairs * np.where(np.abs(lead) <= RISK_TIE, 0.5, lead > 0)
        concordant += (weights[:, block] * (counts @ credit.astype(np.float32))).sum(axis=1)
        comparable += (weights[:, block] * (counts @ pairs.astype(np.float32))).sum(axis=1)
    return {"c_index": _ratio(concordant, comparable)}


_METRICS: dict[TaskName, Callable[[Scored, np.ndarray], dict[str, np.ndarray]]] = {
    "classification": _classification,
    "regression": _regression,
    "survival": _survival,
}
