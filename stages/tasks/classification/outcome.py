"""Reading and checking the outcomes of classification."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from wsi_pipeline.stages.cohort.columns import outcome_column, read_classes
from wsi_pipeline.stages.cohort.identifiers import natural_order
from wsi_pipeline.stages.cohort.joining import JoinedTables, SlideValues
from wsi_pipeline.stages.cohort.samples import Cohort, Notes, Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.task.outcome import OutcomePart

MOST_WHOLE_NUMBER_CLASSES = 10
MOST_FRACTIONAL_CLASSES = 5


class ClassificationOutcome(OutcomePart):
    fields = ("label",)

    def read_outcome(self, tables: JoinedTables, labels: LabelSettings, notes: Notes) -> dict[str, SlideValues]:
        assert labels.target
        column = outcome_column(tables, labels.target, "--target", labels, notes)
        declared = {*labels.order, *(new for _, new in labels.renamings)}
        return {"label": column.by_slide(read_classes(column, declared, notes))}

    def describe_outcomes(self, cohort: Cohort) -> str:
        counts = Counter(sample.label for sample in cohort.samples)
        return ", ".join(f"{name} ({counts[name]})" for name in cohort.classes)

    def strata(self, samples: Sequence[Sample], bins: int) -> np.ndarray:
        return np.array([sample.label for sample in samples])

    def check_cohort(self, cohort: Cohort) -> None:
        if len(cohort.classes) < 2:
            raise UsageError(
                f"Training needs two classes, and every labelled slide is '{cohort.classes[0]}'. "
                "Check --target, and that the other classes' slides have features."
            )
        if not cohort.task_declared and is_a_measurement(cohort.classes):
            raise UsageError(
                f"The target has {len(cohort.classes)} different numbers ({listing(list(cohort.classes), 4)}). "
                "Add --task regression, or --task classification if each is a class."
            )

    def check_groups(self, cohort: Cohort, groups: Sequence[str], unit: str) -> None:
        holders = defaultdict(set)
        for sample, group in zip(cohort.samples, groups, strict=True):
            holders[sample.label].add(group)
        if lonely := [f"'{name}' ({min(holders[name])})" for name in cohort.classes if len(holders[name]) == 1]:
            numeric = " If the target is a measurement, add --task regression." if _all_numbers(cohort.classes) else ""
            tied = any(sample.tied_to for sample in cohort.samples)
            counted = ", where patients whose slides are duplicates count as one" if tied else ""
            raise UsageError(
                f"A class needs two {unit}s, one to train on while the other is tested. These have one{counted}: "
                f"{listing(lonely)}. Check the spelling, merge the class with --recode, or --ignore it.{numeric}"
            )

    def check_fold(self, cohort: Cohort, train: Sequence[Sample], test: Sequence[Sample], where: str) -> list[str]:
        trained = {sample.label for sample in train}
        tested = {sample.label for sample in test}
        if len(trained) < 2:
            raise UsageError(f"{where} trains on class '{train[0].label}' alone. Spread the classes over the folds.")
        warnings = []
        if unseen := [name for name in cohort.classes if name not in trained]:
            warnings.append(f"{where} has no {listing(unseen)} to train on, so its model cannot predict that class.")
        if untested := [name for name in cohort.classes if name not in tested]:
            warnings.append(
                f"{where} has no {listing(untested)} to test on, so its AUC, balanced accuracy and F1 are undefined."
            )
        return warnings

    def too_rare(self, cohort: Cohort, fewest: int) -> list[str]:
        counts = patients_by_class(cohort.samples)
        return [name for name in cohort.classes if counts[name] < fewest]

    def in_order(self, classes: Sequence[str], labels: LabelSettings) -> Sequence[str]:
        return sorted(super().in_order(classes, labels), key=natural_order)


def is_a_measurement(values: Collection[str]) -> bool:
    """Tell whether a target's distinct values are more numbers than are likely to be classes."""
    whole = all(value.lstrip("+-").isdigit() for value in values)
    return _all_numbers(values) and len(values) > (MOST_WHOLE_NUMBER_CLASSES if whole else MOST_FRACTIONAL_CLASSES)


def _all_numbers(names: Collection[str]) -> bool:
    return all(re.fullmatch(r"[+-]?[\d.,]+(e[+-]?\d+)?", name, re.IGNORECASE) for name in names)


def patients_by_class(samples: Sequence[Sample]) -> Counter[str | None]:
    return Counter(label for label, _ in {(sample.label, sample.patient) for sample in samples})
