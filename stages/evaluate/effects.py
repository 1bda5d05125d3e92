"""What the slides add to the covariates, as adjusted ratios from one regression on all scored patients."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.cohort.samples import Covariate, Sample
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.combining import Term
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions, Row
from wsi_pipeline.stages.evaluate.scores.intervals import Z, upper_tail

LARGEST_ERROR = 20  # in log ratio for each standard deviation. Beyond it a term separates the outcomes.


def slide_scores(task: Task, part: Part, classes: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the slides' output as one number for each contrast, standardised within its fold."""
    scores = task.scoring.contrasts(part.alone["slides"], classes, part.extras)
    return {name: (score - score.mean()) / (score.std() or 1.0) for name, score in scores.items()}


def effect_rows(task: Task, predictions: Predictions) -> list[Row]:
    """A patient counts once, with their mean slide score. That score is cross-validated, so its error is widened."""
    scores: dict[str, dict[tuple[object, ...], list[float]]] = defaultdict(lambda: defaultdict(list))
    patients: dict[tuple[object, ...], Sample] = {}
    for part in predictions.scored_parts:
        for contrast, values in slide_scores(task, part, predictions.classes).items():
            for row in part.scored_rows:
                sample = part.samples[row]
                patients.setdefault(key := (sample.patient, *task.presenting.truth_columns(sample).values()), sample)
                scores[contrast][key].append(values[row])
    samples, rows = list(patients.values()), []
    for contrast, by_patient in scores.items():
        columns = {"slides": np.array([np.mean(by_patient[key]) for key in patients])}
        found = _regress(task, columns | _columns(predictions.covariates, samples), samples, predictions, contrast)
        for term, (value, error) in found.items():
            error *= predictions.inflation**0.5 if term == "slides" else 1
            ends = np.array([value, value - Z * error, value + Z * error])
            shown = (
                (np.exp(ends) if task.scoring.effect_is_ratio else ends).tolist() if np.isfinite(error) else [None] * 3
            )
            names = ("ratio" if task.scoring.effect_is_ratio else "difference", "ci_low", "ci_high")
            p = 2 * upper_tail(abs(value) / error) if np.isfinite(error) else None
            rows.append({"term": term, "ratio": None, **dict(zip(names, shown, strict=True)), "p": p})
            rows[-1] |= {"patients": len(samples)} | ({"class": contrast} if contrast else {})
    return rows


def _columns(covariates: Sequence[Covariate], samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    """Numbers keep their units, with gaps at the median. A category is set against its commonest value."""
    columns = {}
    for number, each in enumerate(covariates):
        values = [sample.covariates[number] for sample in samples]
        known, name = (
            [value for value in values if value is not None],
            each.name + " (column)" * (each.name == "slides"),
        )
        if known and each.kind != "category":
            columns[name] = Term(number, True, float(np.median(np.array(known)))).raw(samples)
        elif known:
            counts = Counter(values)
            usual = max(sorted(map(str, set(known))), key=counts.__getitem__)
            for level in sorted(counts.keys() - {usual}, key=str):
                columns[f"{name}: {level or 'missing'} vs {usual}"] = Term(number, False, level).raw(samples)
    return columns


def _regress(
    task: Task,
    columns: dict[str, np.ndarray],
    samples: Sequence[Sample],
    predictions: Predictions,
    contrast: str,
) -> dict[str, tuple[float, float]]:
    """Return each term's coefficient and standard error. One that cannot be estimated has an infinite error."""
    found, kept = dict.fromkeys(columns, (0.0, np.inf)), dict[str, np.ndarray]()
    for name, values in columns.items():
        standard = (values - values.mean()) / (values.std() or 1.0)
        if np.linalg.matrix_rank(np.stack([*kept.values(), standard]), tol=1e-6) > len(kept):
            kept[name] = standard
    if 0 < len(kept) < len(samples) - 1:
        with warnings.catch_warnings(action="ignore"):
            try:
                values, errors = task.scoring.regress(
                    np.stack(list(kept.values()), 1), samples, predictions.classes, contrast
                )
            except np.linalg.LinAlgError:
                return found
        for name, value, error in zip(kept, values, errors, strict=False):
            if error > 0 and (error < LARGEST_ERROR or not task.scoring.effect_is_ratio):
                found[name] = (float(value / columns[name].std()), float(error / columns[name].std()))
    return found
