"""Reading and checking the outcomes of regression."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.cohort.columns import outcome_column
from wsi_pipeline.stages.cohort.joining import JoinedTables, SlideValues
from wsi_pipeline.stages.cohort.samples import Cohort, Notes, Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.task.outcome import OutcomePart

MOST_VALUE_BINS = 5


class RegressionOutcome(OutcomePart):
    fields = ("value",)

    def read_outcome(self, tables: JoinedTables, labels: LabelSettings, notes: Notes) -> dict[str, SlideValues]:
        assert labels.target
        column = outcome_column(tables, labels.target, "--target", labels, notes)
        return {"value": column.by_slide(column.numbers())}

    def describe_outcomes(self, cohort: Cohort) -> str:
        values = values_of(cohort.samples)
        return f"values from {values.min():g} to {values.max():g}"

    def strata(self, samples: Sequence[Sample], bins: int) -> np.ndarray:
        values = values_of(samples)
        edges = np.quantile(values, np.linspace(0, 1, min(max(bins, 1), MOST_VALUE_BINS) + 1)[1:-1])
        return np.searchsorted(edges, values)

    def check_cohort(self, cohort: Cohort) -> None:
        if len({sample.value for sample in cohort.samples}) < 2:
            raise UsageError(f"Every labelled slide has the value {cohort.samples[0].value}. Check --target.")

    def check_fold(self, cohort: Cohort, train: Sequence[Sample], test: Sequence[Sample], where: str) -> list[str]:
        constant = len({sample.value for sample in test}) < 2
        return [f"{where} tests on a single value, so its R² is undefined."] if constant else []


def values_of(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([sample.value for sample in samples], float)
