"""The first part of a task: reading its outcome from a table, and checking cohorts and folds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from wsi_pipeline.stages.common.errors import UsageError

if TYPE_CHECKING:
    from wsi_pipeline.stages.cohort.joining import JoinedTables, SlideValues
    from wsi_pipeline.stages.cohort.samples import Cohort, Level, Notes, Sample
    from wsi_pipeline.stages.cohort.settings import LabelSettings


class OutcomePart(ABC):
    """What reading labels and drawing folds ask of a task."""

    fields: ClassVar[tuple[str, ...]]
    """The fields of `Sample` that hold the outcome."""
    level: ClassVar[Level] = "slide"
    """What makes a bag, unless the settings say."""
    one_outcome_a_patient: ClassVar[str | None] = None
    """The remedy to give, if a patient's slides must agree even as bags of their own."""

    def is_labelled(self, sample: Sample) -> bool:
        return all(getattr(sample, field) is not None for field in self.fields)

    @abstractmethod
    def read_outcome(self, tables: JoinedTables, labels: LabelSettings, notes: Notes) -> dict[str, SlideValues]:
        """Read `fields` from the columns that the settings name."""

    def in_order(self, classes: Sequence[str], labels: LabelSettings) -> Sequence[str]:
        """Return the classes in the order of the model's outputs."""
        if labels.order:
            raise UsageError("--order is for grades. Add --task ordinal, or leave it out.")
        return classes

    def too_rare(self, cohort: Cohort, fewest: int) -> list[str]:
        """Return the outcomes that too few patients have for a screen to test."""
        patients = {sample.patient for sample in cohort.samples}
        return ["a value"] if len(patients) < 2 * fewest else []

    @abstractmethod
    def describe_outcomes(self, cohort: Cohort) -> str:
        """Sum the outcomes up in a few words."""

    @abstractmethod
    def strata(self, samples: Sequence[Sample], bins: int) -> np.ndarray:
        """Return a value for each sample that folds should spread evenly. A measurement has room for `bins`."""

    @abstractmethod
    def check_cohort(self, cohort: Cohort) -> None:
        """Refuse outcomes that nothing can be learned from."""

    def check_groups(self, cohort: Cohort, groups: Sequence[str], unit: str) -> None:
        """Refuse to draw folds of these patients or sites, one named for each sample."""
        return

    @abstractmethod
    def check_fold(self, cohort: Cohort, train: Sequence[Sample], test: Sequence[Sample], where: str) -> list[str]:
        """Refuse a fold that cannot be trained, and return warnings about one that cannot be scored."""
