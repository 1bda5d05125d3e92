"""The table of a cohort's characteristics that opens a paper."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wsi_pipeline.stages.cohort.identifiers import natural_order
from wsi_pipeline.stages.cohort.samples import one_each
from wsi_pipeline.stages.cohort.tcga import site_of
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.predictions import Predictions, Row

MEDIAN = "median (IQR)"


def characteristics(task: Task, predictions: Predictions) -> list[Row]:
    """Describe the patients who were scored or, if nobody was, all who were predicted.

    A patient whose slides differ in outcome counts under each.
    """
    scored = [part.samples[row] for part in predictions.parts for row in part.scored_rows]
    described = scored or [sample for part in predictions.parts for sample in part.samples]
    samples = list({sample.id: sample for sample in described}.values())
    patients = one_each(samples)

    rows = [_row("Patients", "", len(patients))] if predictions.patients_known else []
    rows.append(_row("Slides", "", sum(len(sample.slides) for sample in samples)))
    if sites := set(map(site_of, patients)) - {None}:
        rows.append(_row("Sites", "", len(sites)))
    outcomes = {}
    for sample in samples:
        outcome = task.presenting.truth_columns(sample)
        outcomes[sample.patient, *outcome.values()] = outcome
    for name in task.presenting.truth_columns(samples[0]):
        rows += _summary(name, [outcome[name] for outcome in outcomes.values()])
    for place, covariate in enumerate(predictions.covariates):
        values: list[Any] = [patient.covariates[place] for patient in patients]
        if covariate.kind == "step":
            values = [None if value is None else int(value) for value in values]
        rows += _summary(covariate.name, values)
    rows += _summary("site", [patient.site for patient in patients])
    rows += _summary("subgroup", [patient.group for patient in patients])
    return rows


def characteristics_by_cohort(task: Task, cohorts: Mapping[str, Predictions]) -> list[Row]:
    """Return the rows of `characteristics`, with a column for each cohort in place of `value`."""
    values: dict[str, dict[str, Row]] = {}
    for cohort, predictions in cohorts.items():
        for row in characteristics(task, predictions):
            values.setdefault(row["characteristic"], {}).setdefault(row["level"], {})[cohort] = row["value"]
    rows = []
    for name, levels in values.items():
        for level in sorted(levels, key=lambda level: (level == "missing", natural_order(level))):
            nobody = "" if level in ("", MEDIAN) else "0 (0%)"
            cells = {cohort: levels[level].get(cohort, nobody) for cohort in cohorts}
            rows.append({"characteristic": name, "level": level} | cells)
    return rows


def _summary(name: str, values: Sequence[Any]) -> list[Row]:
    """Give a measurement's median and quartiles, and count anything else by its levels."""
    known = [value for value in values if value is not None]
    if not known:
        return []
    rows = []
    counts = []
    if isinstance(known[0], float):
        low, middle, high = np.percentile(known, [25, 50, 75])
        rows.append(_row(name, MEDIAN, f"{middle:.4g} ({low:.4g} to {high:.4g})"))
    else:
        counts = sorted(Counter(known).items())
    if len(known) < len(values):
        counts.append(("missing", len(values) - len(known)))
    return rows + [_row(name, level, f"{count} ({count / len(values):.0%})") for level, count in counts]


def _row(name: str, level: object, value: object) -> Row:
    return {"characteristic": name, "level": str(level), "value": str(value)}
