"""Reading and checking the outcomes of survival."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.cohort.columns import outcome_column, read_events, read_times
from wsi_pipeline.stages.cohort.joining import JoinedTables, SlideValues
from wsi_pipeline.stages.cohort.samples import Cohort, Notes, Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.task.outcome import OutcomePart


class SurvivalOutcome(OutcomePart):
    fields = ("time", "event")
    level = "patient"
    one_outcome_a_patient = "A patient has one survival time and status: correct the rows."

    def read_outcome(self, tables: JoinedTables, labels: LabelSettings, notes: Notes) -> dict[str, SlideValues]:
        name = labels.event or labels.censored
        assert labels.time and name
        column = outcome_column(tables, name, "--event" if labels.event else "--censored", labels, notes)
        events = column.by_slide(read_events(column, flags_censoring=bool(labels.censored)))
        return {"event": events, "time": read_times(tables, labels.time, events, notes)}

    def describe_outcomes(self, cohort: Cohort) -> str:
        patients = len({sample.patient for sample in cohort.samples})
        events = count_events(cohort.samples)
        return f"{events} events, {patients - events} censored"

    def strata(self, samples: Sequence[Sample], bins: int) -> np.ndarray:
        return np.array([sample.event for sample in samples])

    def check_cohort(self, cohort: Cohort) -> None:
        if (events := count_events(cohort.samples)) < 2:
            raise UsageError(
                f"Survival training needs at least 2 events, and the cohort has {events}. "
                "Check the flag: 1 means an event under --event, and no event under --censored."
            )

    def check_fold(self, cohort: Cohort, train: Sequence[Sample], test: Sequence[Sample], where: str) -> list[str]:
        if not count_events(train):
            raise UsageError(f"{where} has no event to train on. Spread the events over the folds.")
        return [] if count_events(test) else [f"{where} has no event to test on, so its C-index is undefined."]


def times_and_events(samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([sample.time for sample in samples], float), np.array([sample.event for sample in samples], bool)


def count_events(samples: Sequence[Sample]) -> int:
    return len({sample.patient for sample in samples if sample.event})
