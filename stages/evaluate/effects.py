"""What the slides add to the covariates, as adjusted ratios from one regression on all scored patients."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from wsi_pipeline.stages.cohort.samples import Covariate, Sample
from wsi_pipeline.stages.common.errors import listing
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.combining import Term
from wsi_pipeline.stages.evaluate.predictions import SLIDES, Part, Predictions, Row
from wsi_pipeline.stages.evaluate.scores.intervals import Z, upper_tail

LARGEST_ERROR = 20  # in log ratio for each standard deviation. Beyond it a term separates the outcomes.
LEAST_OWN_VARIANCE = 0.005  # With less that earlier terms do not explain, a term only repeats them.

Regression = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From a design matrix to coefficients and their standard errors."""


class Coefficient(NamedTuple):
    value: float
    error: float


def slide_scores(task: Task, part: Part, classes: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the slides' output as one number for each contrast, standardised within its fold."""
    scores = task.scoring.contrasts(part.of_source(SLIDES), classes)
    return {name: _standardised(score) for name, score in scores.items()}


def effect_rows(task: Task, predictions: Predictions) -> list[Row]:
    """Return a row for each term. One that cannot be estimated has empty cells, and a `note` that says why.

    A patient counts once, with their mean slide score. That score is cross-validated, so its error is widened.
    """
    patients, scores = _scores_by_patient(task, predictions)
    rows = []
    for contrast, score in scores.items():
        columns = {SLIDES: score} | _covariate_columns(predictions.covariates, patients)
        regression = partial(task.scoring.regress, samples=patients, classes=predictions.classes, contrast=contrast)
        coefficients, notes = _estimate(regression, columns, task.scoring.effect_is_ratio)
        for term in columns:
            inflation = predictions.inflation if term == SLIDES else 1.0
            row = {"term": term} | _effect_cells(task, coefficients.get(term), inflation) | {"patients": len(patients)}
            if contrast:
                row["class"] = contrast
            rows.append(row | {"note": notes.get(term)})
    return rows


def _effect_cells(task: Task, coefficient: Coefficient | None, inflation: float) -> Row:
    name = "ratio" if task.scoring.effect_is_ratio else "difference"
    cells: Row = dict.fromkeys(("ratio", name, "ci_low", "ci_high", "p"))
    if coefficient:
        error = coefficient.error * inflation**0.5
        estimates = coefficient.value + np.array([0, -Z, Z]) * error
        if task.scoring.effect_is_ratio:
            estimates = np.exp(estimates)
        cells |= dict(zip((name, "ci_low", "ci_high"), estimates.tolist(), strict=True))
        cells["p"] = 2 * upper_tail(abs(coefficient.value) / error)
    return cells


def _scores_by_patient(task: Task, predictions: Predictions) -> tuple[list[Sample], dict[str, np.ndarray]]:
    """Return a sample for each patient and outcome, and their mean slide scores by contrast."""
    patients: dict[tuple[object, ...], Sample] = {}
    scores: dict[str, dict[tuple[object, ...], list[float]]] = defaultdict(lambda: defaultdict(list))
    for part in predictions.scored_parts:
        for contrast, values in slide_scores(task, part, predictions.classes).items():
            for row in part.scored_rows:
                sample = part.samples[row]
                key = (sample.patient, *task.presenting.truth_columns(sample).values())
                patients.setdefault(key, sample)
                scores[contrast][key].append(values[row])
    means = {contrast: np.array([np.mean(found[key]) for key in patients]) for contrast, found in scores.items()}
    return list(patients.values()), means


def _covariate_columns(covariates: Sequence[Covariate], samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    """Numbers keep their units, with gaps at the median. A category is set against its commonest value."""
    columns = {}
    for place, covariate in enumerate(covariates):
        values = [sample.covariates[place] for sample in samples]
        known = [value for value in values if value is not None]
        name = f"{SLIDES} (column)" if covariate.name == SLIDES else covariate.name
        if known and covariate.kind != "category":
            columns[name] = Term(place, True, float(np.median(np.array(known)))).raw(samples)
        elif known:
            counts = Counter(values)
            commonest = max(sorted(map(str, set(known))), key=counts.__getitem__)
            for level in sorted(counts.keys() - {commonest}, key=str):
                columns[f"{name}: {level or 'missing'} vs {commonest}"] = Term(place, False, level).raw(samples)
    return columns


def _estimate(
    regression: Regression, columns: dict[str, np.ndarray], is_ratio: bool
) -> tuple[dict[str, Coefficient], dict[str, str]]:
    """Return the coefficients of the terms that have one, and why the others have none."""
    terms, notes = _independent_terms(columns)
    fitted = _fit(regression, terms)
    if fitted is None:  # Some term breaks the whole fit. Adding them one at a time finds it.
        sound: dict[str, np.ndarray] = {}
        for name, column in terms.items():
            if _fit(regression, sound | {name: column}) is None:
                notes[name] = "left out: with it the regression has no solution, as too few patients differ in it"
            else:
                sound[name] = column
        fitted = _fit(regression, sound) or {}
    coefficients = {}
    for name, (value, error) in fitted.items():
        if is_ratio and error >= LARGEST_ERROR:
            notes[name] = "no finite estimate: it separates the outcomes"
        else:
            spread = float(columns[name].std())
            coefficients[name] = Coefficient(value / spread, error / spread)
    return coefficients, notes


def _independent_terms(columns: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the standardised terms that say something of their own, and why the others do not."""
    kept: dict[str, np.ndarray] = {}
    notes = {}
    for name, values in columns.items():
        if not np.ptp(values):
            notes[name] = "left out: it is the same for every patient"
            continue
        column = _standardised(values)
        if kept:
            basis = np.stack(list(kept.values()), axis=1)
            weights = np.linalg.lstsq(basis, column)[0]
            if (column - basis @ weights).var() < LEAST_OWN_VARIANCE:
                repeated = [other for other, weight in zip(kept, weights, strict=True) if abs(weight) > 0.1]
                notes[name] = f"left out: it is collinear with {listing(repeated)}"
                continue
        kept[name] = column
    return kept, notes


def _fit(regression: Regression, terms: dict[str, np.ndarray]) -> dict[str, Coefficient] | None:
    """Return None if the regression has no solution."""
    if not terms:
        return {}
    matrix = np.stack(list(terms.values()), axis=1)
    if len(terms) >= len(matrix) - 1:
        return None
    with warnings.catch_warnings(action="ignore"):
        try:
            values, errors = regression(matrix)
        except np.linalg.LinAlgError:
            return None
    fitted = {name: Coefficient(float(values[place]), float(errors[place])) for place, name in enumerate(terms)}
    is_sound = all(np.isfinite(value) and 0 < error < np.inf for value, error in fitted.values())
    return fitted if is_sound else None


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1.0)
