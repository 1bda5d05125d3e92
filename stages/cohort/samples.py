"""What a label table says once it is matched to slides."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Level = Literal["slide", "patient"]
Value = float | str | None


@dataclass(frozen=True)
class Covariate:
    """A step is a stage or grade, read as its number. `levels` are a category's values in training."""

    name: str
    kind: Literal["number", "step", "category"]
    levels: tuple[str, ...] = ()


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
    covariates: tuple[Value, ...] = ()
    group: str | None = None

    def for_training(self) -> dict[str, Any]:
        """Return what a network's training depends on."""
        return {name: value for name, value in asdict(self).items() if name not in ("covariates", "group")}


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
    covariates: tuple[Covariate, ...] = ()
    listed: tuple[tuple[str, str], ...] = ()  # for new slides: every slide in their table, with its patient


@dataclass(frozen=True)
class Split:
    """One fold, as sorted indices into `Cohort.samples`. No patient is in two parts."""

    name: str
    train: tuple[int, ...]
    validation: tuple[int, ...]
    test: tuple[int, ...]
