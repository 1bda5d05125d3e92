"""What a label table says once it is matched to slides."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["slide", "patient"]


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

    task: str
    level: Level
    samples: tuple[Sample, ...]
    classes: tuple[str, ...] = ()
    patients_known: bool = True
    without_features: tuple[str, ...] = ()
    without_label: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    task_declared: bool = False
    listed: tuple[tuple[str, str], ...] = ()  # for new slides: every slide in their table, with its patient


@dataclass(frozen=True)
class Split:
    """One fold, as sorted indices into `Cohort.samples`. No patient is in two parts."""

    name: str
    train: tuple[int, ...]
    validation: tuple[int, ...]
    test: tuple[int, ...]
