"""What a label table says once it is matched to slides."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

TaskName = Literal["classification", "regression", "survival"]


@dataclass(frozen=True)
class Sample:
    """One labelled bag: a slide, or all of a patient's slides."""

    id: str
    slides: tuple[str, ...]
    patient: str
    label: str | None = None
    value: float | None = None
    time: float | None = None
    event: bool | None = None
    site: str | None = None
    fold: str | None = None


@dataclass(frozen=True)
class Cohort:
    """The samples in order of id, and an account of what was left out."""

    task: TaskName
    level: Literal["slide", "patient"]
    samples: tuple[Sample, ...]
    classes: tuple[str, ...] = ()
    patients_known: bool = True
    without_features: tuple[str, ...] = ()
    without_label: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    task_declared: bool = False

    def describe(self) -> str:
        """Say in one line what was read, so that a wrong column or a reversed event flag shows."""
        slides = sum(len(sample.slides) for sample in self.samples)
        patients = len({sample.patient for sample in self.samples})
        size = f"{slides} slides of {patients} patients" if self.patients_known else f"{slides} slides"
        if self.task == "survival":
            events = len({sample.patient for sample in self.samples if sample.event})
            return f"{size}: {events} events, {patients - events} censored"
        if self.task == "regression":
            values = [sample.value for sample in self.samples if sample.value is not None]
            return f"{size}: values from {min(values):g} to {max(values):g}"
        counts = Counter(sample.label for sample in self.samples)
        return f"{size}: " + ", ".join(f"{name} ({counts[name]})" for name in self.classes)


@dataclass(frozen=True)
class Split:
    """One fold, as sorted indices into `Cohort.samples`. No patient is in two parts."""

    name: str
    train: tuple[int, ...]
    validation: tuple[int, ...]
    test: tuple[int, ...]
