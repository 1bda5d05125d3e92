"""Several targets' cohorts as one, which is divided once for all of them.

The targets of a joint training share a network, so a patient whom one target trains on cannot be tested for another.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from wsi_pipeline.stages.cohort.joining import JoinedTables, SlideValues
from wsi_pipeline.stages.cohort.samples import Cohort, Notes, Sample, Split
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.task.outcome import OutcomePart

SMALLEST_STRATUM = 10  # samples, unless they are most of those with their outcome


class Target(NamedTuple):
    """One target's task and its own cohort."""

    task: Task
    cohort: Cohort


@dataclass(frozen=True)
class JointSample(Sample):
    """A bag with each target's own sample of it, or None where the bag has no label for that target."""

    outcomes: tuple[Sample | None, ...] = ()


def labelled_for(number: int, samples: Sequence[Sample]) -> tuple[list[int], list[Sample]]:
    """Return the places of the joint samples that have the target of this number, and that target's own samples."""
    outcomes = (cast(JointSample, sample).outcomes[number] for sample in samples)
    own = {place: sample for place, sample in enumerate(outcomes) if sample}
    return list(own), list(own.values())


@dataclass(frozen=True)
class JointCohort:
    """The bags that have a label for any target.

    Attributes:
        names: The targets' names, in order. A target's number is its place here.
        cohort: Its samples are `JointSample`s.
    """

    names: tuple[str, ...]
    targets: tuple[Target, ...]
    cohort: Cohort

    @classmethod
    def of(cls, named: Mapping[str, Target], tie: Callable[[Sequence[Sample]], list[Sample]]) -> "JointCohort":
        """Join the targets' cohorts. `tie` finds the patients who may be one person, whatever their targets."""
        names = tuple(sorted(named))
        targets = tuple(named[name] for name in names)
        by_slides = [{sample.slides: sample for sample in target.cohort.samples} for target in targets]
        bags = {slides: sample for own in by_slides for slides, sample in own.items()}
        samples = [
            JointSample(
                id=bag.id,
                slides=bag.slides,
                patient=bag.patient,
                site=bag.site,
                fold=bag.fold,
                outcomes=tuple(own.get(bag.slides) for own in by_slides),
            )
            for bag in sorted(bags.values(), key=lambda bag: (bag.id, bag.slides))
        ]
        patients_known = all(target.cohort.patients_known for target in targets)
        cohort = Cohort("joint", targets[0].cohort.level, tuple(tie(samples)), patients_known=patients_known)
        return cls(names, targets, cohort)

    @property
    def task(self) -> Task:
        """The task to divide the joint cohort by. Only its `outcome` is about all of the targets."""
        return replace(self.targets[0].task, name=self.cohort.task, outcome=_AllOutcomes(self.targets))

    @cached_property
    def key(self) -> str:
        """A key of all that a training on it depends on."""
        own = [
            [task.name, cohort.level, cohort.classes, [sample.for_training() for sample in cohort.samples]]
            for task, cohort in self.targets
        ]
        return digest(own)

    def own_split(self, number: int, split: Split) -> Split:
        """Return a fold of the joint cohort as a fold of the cohort of the target of this number."""
        index_of = {sample.slides: index for index, sample in enumerate(self.targets[number].cohort.samples)}

        def own(indices: Sequence[int]) -> tuple[int, ...]:
            bags = (self.cohort.samples[index].slides for index in indices)
            return tuple(index_of[slides] for slides in bags if slides in index_of)

        return Split(split.name, own(split.train), own(split.validation), own(split.test))


class _AllOutcomes(OutcomePart):
    """The outcomes of joint samples, for drawing folds. Each target reads and checks its own."""

    fields = ("outcomes",)

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = targets

    def strata(self, samples: Sequence[Sample], bins: int) -> np.ndarray:
        """Put each sample with the rarest of its outcomes. With many targets, no two samples would share them all."""
        groups: list[np.ndarray] = []
        for number, target in enumerate(self._targets):
            places, own = labelled_for(number, samples)
            if own:
                strata = target.task.outcome.strata(own, bins)
                groups += [np.array(places)[strata == stratum] for stratum in np.unique(strata)]
        stratum_of = np.full(len(samples), -1)
        for stratum, group in enumerate(sorted(groups, key=len)):
            free = group[stratum_of[group] < 0]
            if len(free) >= min(SMALLEST_STRATUM, len(group) / 2):
                stratum_of[free] = stratum
        return stratum_of

    def describe_outcomes(self, cohort: Cohort) -> str:
        return f"{len(self._targets)} targets"

    def read_outcome(self, tables: JoinedTables, labels: LabelSettings, notes: Notes) -> dict[str, SlideValues]:
        raise TypeError("A joint cohort is made of its targets' cohorts, and is not read.")

    def check_cohort(self, cohort: Cohort) -> None:
        return

    def check_fold(self, cohort: Cohort, train: Sequence[Sample], test: Sequence[Sample], where: str) -> list[str]:
        return []
