"""Reading and checking the outcomes of regression."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import Table
from wsi_pipeline.stages.common.task.outcome import Columns, OutcomePart

if TYPE_CHECKING:
    pass

MOST_VALUE_BINS = 5


class RegressionOutcome(OutcomePart):
    fields = ("value",)

    def read_outcome(self, table: Table, labels: LabelSettings, warnings: list[str]) -> Columns:
        assert labels.target
        return {"value": (labels.target, table.numbers(labels.target))}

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
