"""A model's predictions, as values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from wsi_pipeline.stages.cohort.samples import Covariate, Level, Sample
from wsi_pipeline.stages.common.task.scoring import Scored, Scorer
from wsi_pipeline.stages.evaluate.scores.intervals import inflation_of

Row = dict[str, Any]
Confidence = list[dict[str, Any]]
"""What a task fitted to say how sure its predictions are. It fits in JSON, and only the task reads it."""


@dataclass(frozen=True)
class Part:
    """The samples that one fold's model predicted. `fold` is None where the whole ensemble did.

    The ensemble's part has each model's output in `fold_outputs`. `columns` go into the table as they are. `extras`
    are the task's own, such as a threshold. With covariates, `output` is the `combiner`'s, and `alone` has those of
    the slides and of the covariates.
    """

    name: str
    fold: int | None
    samples: Sequence[Sample]
    output: np.ndarray
    scored_rows: list[int]
    confidence: Confidence
    fold_outputs: np.ndarray | None = None
    columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    extras: Mapping[str, Any] = field(default_factory=dict)
    alone: Mapping[str, np.ndarray] = field(default_factory=dict)
    combiner: dict[str, Any] | None = None

    def scored(self, task: Scorer, classes: Sequence[str]) -> Scored:
        return task.scored(classes, [self.samples[row] for row in self.scored_rows], self.output[self.scored_rows])


@dataclass(frozen=True)
class Predictions:
    """A part for each fold, or the ensemble's one. `coverage` is what the parts' confidence was fitted for."""

    parts: Sequence[Part]
    classes: Sequence[str]
    level: Level
    patients_known: bool
    labelled: bool
    coverage: float
    covariates: Sequence[Covariate] = ()

    @property
    def inflation(self) -> float:
        return inflation_of(len(self.parts))

    def alone(self, source: str) -> "Predictions":
        """Return those of the "slides" or the "covariates" alone, for scoring."""
        return replace(self, parts=[replace(part, output=part.alone.get(source, part.output)) for part in self.parts])

    @property
    def scored_parts(self) -> list[Part]:
        return [part for part in self.parts if part.scored_rows]

    def scored(self, task: Scorer) -> list[Scored]:
        return [part.scored(task, self.classes) for part in self.scored_parts]

    def names(self, part: Part, sample: Sample) -> Row:
        """Return the columns that say whose row this is."""
        slide = {"slide_id": sample.id} if self.level == "slide" else {}
        patient = {"case_id": sample.patient} if self.patients_known or not slide else {}
        return slide | patient | {"fold": None if part.fold is None else part.name}
