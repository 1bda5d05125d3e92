"""A cohort: what the label tables say once they are matched to slides, and whom they leave out."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from wsi_pipeline.stages.common.errors import listing

Level = Literal["slide", "patient"]
Value = float | str | None


@dataclass(frozen=True)
class Covariate:
    """A clinical column, as it was read for training.

    Attributes:
        kind: A step is a stage or grade, which is read as its number.
        levels: A category's values.
        limits: The numbers that are plausible: those of training with a wide margin, rounded outwards.
    """

    name: str
    kind: Literal["number", "step", "category"]
    levels: tuple[str, ...] = ()
    limits: tuple[float, float] | None = None


@dataclass(frozen=True)
class Sample:
    """One bag, which is a slide or all of a patient's slides, with what the tables say about it.

    Attributes:
        patient: The patient's id, or the slide's where no patient is known.
        group: Its value in the column of `--subgroups`.
        tied_to: Set where several patients must share a fold, as when they have a slide in common.
        covariate_note: For a new patient, which covariates could not be used, and why.
    """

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
    tied_to: str | None = None
    covariate_note: str | None = None

    @property
    def unit(self) -> str:
        """What is never divided between training and testing: its patient, or several that are tied together."""
        return self.tied_to or self.patient

    def for_training(self) -> dict[str, Any]:
        """Return what a network's training depends on. The folds, which the ties shape, are not part of it."""
        unused = ("covariates", "group", "tied_to", "covariate_note")
        return {name: value for name, value in asdict(self).items() if name not in unused}


@dataclass
class Notes:
    """What the steps of reading have to tell the user. `left_out` has slides by the reason, such as "by --where"."""

    warnings: list[str] = field(default_factory=list)
    left_out: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def leave_out(self, slides: Iterable[str], reason: str) -> None:
        if found := tuple(sorted(slides)):
            self.left_out[reason] = found

    def slides_left_out(self) -> set[str]:
        return {slide for slides in self.left_out.values() for slide in slides}


@dataclass(frozen=True)
class Cohort:
    """The samples in order of id, and an account of everyone else.

    Attributes:
        patients_known: Whether the patient is established for every sample that has an outcome or, if none has, for
            every sample.
        without_features: Labelled slides or patients that are not among the slides at hand.
        without_label: Slides at hand for which the tables have no outcome.
        left_out: The other slides that are not trained on or scored, by the reason.
        task_declared: Whether `--task` was given.
        patient_columns: The columns that named the patients.
        same_patient_ids: For new slides, whether their patients have ids of the kind that training's had.
        listed: For new slides, every slide that their tables name, at hand or not, with its patient.
        held_out: The cohorts that `--holdout` keeps out of this one, by name.
    """

    task: str
    level: Level
    samples: tuple[Sample, ...]
    classes: tuple[str, ...] = ()
    patients_known: bool = True
    without_features: tuple[str, ...] = ()
    without_label: tuple[str, ...] = ()
    left_out: dict[str, tuple[str, ...]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    task_declared: bool = False
    covariates: tuple[Covariate, ...] = ()
    patient_columns: tuple[str, ...] = ()
    same_patient_ids: bool = True
    listed: tuple[tuple[str, str], ...] = ()
    held_out: dict[str, "Cohort"] = field(default_factory=dict)

    @property
    def slides(self) -> list[str]:
        """The slides of all of its bags."""
        return [slide for sample in self.samples for slide in sample.slides]

    @property
    def held_out_slides(self) -> list[str]:
        return sorted({slide for cohort in self.held_out.values() for slide in cohort.slides})

    def notices(self) -> list[str]:
        """Return every warning, and a line for each reason that left someone out."""
        in_bags = set(self.slides)
        lines = list(self.warnings)
        for reason, slides in self.left_out.items():
            fate = "not scored" if in_bags.issuperset(slides) else "left out"
            lines.append(f"{len(slides)} {fate} {reason}: {listing(slides)}")
        gaps = {
            "labelled but with no features": self.without_features,
            "with features but no label": self.without_label,
        }
        lines += [f"{len(names)} {what}: {listing(names)}" for what, names in gaps.items() if names]
        return lines + [f"Held-out {name}: {line}" for name, own in self.held_out.items() for line in own.notices()]


@dataclass(frozen=True)
class Split:
    """One fold, as sorted indices into `Cohort.samples`. No patient is in two parts."""

    name: str
    train: tuple[int, ...]
    validation: tuple[int, ...]
    test: tuple[int, ...]


def one_each(samples: Sequence[Sample]) -> list[Sample]:
    """Return one sample of each patient."""
    return list({sample.patient: sample for sample in samples}.values())
