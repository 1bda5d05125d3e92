"""The table of a cohort's characteristics that opens a paper."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from wsi_pipeline.stages.cohort.samples import one_each
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.predictions import Predictions, Row


def characteristics(task: Task, predictions: Predictions) -> list[Row]:
    """Count patients. One whose slides differ in outcome counts under each."""
    samples = list({sample.id: sample for part in predictions.parts for sample in part.samples}.values())
    patients, slides = one_each(samples), sum(len(sample.slides) for sample in samples)
    rows = [_row("Patients", "", len(patients))] * predictions.patients_known + [_row("Slides", "", slides)]
    truths = {
        (each.patient, *task.presenting.truth_columns(each).values()): task.presenting.truth_columns(each)
        for each in samples
    }
    for name in task.presenting.truth_columns(samples[0]):
        rows += _summary(name, [truth[name] for truth in truths.values()])
    for number, each in enumerate(predictions.covariates):
        values = [sample.covariates[number] for sample in patients]
        rows += _summary(each.name, [int(v) if isinstance(v, float) and each.kind == "step" else v for v in values])
    return rows + _summary("site", [s.site for s in patients]) + _summary("subgroup", [s.group for s in patients])


def _summary(name: str, values: Sequence[Any]) -> list[Row]:
    if not (known := [value for value in values if value is not None]):
        return []
    counts, rows = [("missing", len(values) - len(known))] * (len(known) < len(values)), []
    if isinstance(known[0], float):
        low, middle, high = np.percentile(known, [25, 50, 75])
        rows.append(_row(name, "median (IQR)", f"{middle:.4g} ({low:.4g} to {high:.4g})"))
    else:
        counts = sorted(Counter(known).items()) + counts
    return rows + [_row(name, level, f"{count} ({count / len(values):.0%})") for level, count in counts]


def _row(name: str, level: object, value: object) -> Row:
    return {"characteristic": name, "level": str(level), "value": str(value)}
