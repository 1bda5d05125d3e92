"""The first part of a task: reading its outcome from a table, and checking cohorts and folds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import Table

if TYPE_CHECKING:
    from wsi_pipeline.stages.cohort.samples import Cohort, Level, Sample
    from wsi_pipeline.stages.cohort.settings import LabelSettings

Columns = dict[str, tuple[str, Sequence[Any]]]
"""For some of `Sample`'s fields: the column's name, and each row's value or None."""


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
    def read_outcome(self, table: Table, labels: LabelSettings, warnings: list[str]) -> Columns:
        """Read `fields` from the columns that the settings name."""

    def fault(self, values: Mapping[str, Any]) -> tuple[str, str] | None:
        """Return the field that makes a labelled slide's outcome impossible, and the message."""
        return None

    def in_order(self, classes: Sequence[str], labels: LabelSettings) -> Sequence[str]:
        if labels.order:
            raise UsageError("--order is for grades. Add --task ordinal, or leave it out.")
        return classes

    def too_rare(self, cohort: Cohort, fewest: int) -> list[str]:
        """Return the outcomes that too few patients have for a screen to test."""
        return ["a value"] * (len({sample.patient for sample in cohort.samples}) < 2 * fewest)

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
