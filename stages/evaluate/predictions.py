"""A model's predictions, as values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from wsi_pipeline.stages.cohort.samples import Covariate, Level, Sample
from wsi_pipeline.stages.common.task.scoring import Scored, ScoringPart
from wsi_pipeline.stages.evaluate.scores.intervals import inflation_of

Row = dict[str, Any]
Calibration = list[dict[str, Any]]
"""What a task fitted on held-out patients. It fits in JSON, holds no patient's row, and only the task reads it."""
Confidence = list[dict[str, Any]]
"""A calibration at one coverage, which says how sure a part's predictions are."""

SLIDES = "slides"
COVARIATES = "covariates"


@dataclass(frozen=True)
class Part:
    """The samples that one fold's model predicted, or that a saved model's whole ensemble did.

    Attributes:
        name: The fold's name.
        fold: The fold's number, or None for the ensemble.
        output: A row for each sample. With covariates, it is that of the slides and the covariates together.
        scored_rows: The rows that count towards scores.
        fold_outputs: For the ensemble, the output of each of its models.
        columns: Further columns of the table, with a value for each sample.
        extras: What the task was asked for beyond its confidence: an operating point, or horizons.
        alone: With covariates, the outputs of the `SLIDES` alone and of the `COVARIATES` alone.
        alone_confidence: The confidence of those, where it has a say in their predictions.
    """

    name: str
    fold: int | None
    samples: Sequence[Sample]
    output: np.ndarray
    scored_rows: list[int]
    confidence: Confidence = field(default_factory=list)
    fold_outputs: np.ndarray | None = None
    columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    extras: Mapping[str, Any] = field(default_factory=dict)
    alone: Mapping[str, np.ndarray] = field(default_factory=dict)
    alone_confidence: Mapping[str, Confidence] = field(default_factory=dict)

    def scored(self, scoring: ScoringPart, classes: Sequence[str]) -> Scored:
        """Return the scored rows with their truth, and with the predictions that the table reports."""
        samples = [self.samples[row] for row in self.scored_rows]
        return scoring.calibrated(scoring.scored(classes, samples, self.output[self.scored_rows]), self.confidence)

    def of_source(self, source: str) -> "Part":
        """Return the part of the `SLIDES` or the `COVARIATES` alone. With no covariates, that is this part."""
        if source not in self.alone:
            return self
        return replace(self, output=self.alone[source], confidence=self.alone_confidence.get(source, []))


@dataclass(frozen=True)
class Predictions:
    """A part for each fold, or the ensemble's one.

    Attributes:
        labelled: Whether any sample has an outcome.
        coverage: What the parts' confidence was fitted for.
        failures: Rows for the slides that have no prediction, each with the reason.
        repeats: The number of seeds whose parts these are.
    """

    parts: Sequence[Part]
    classes: Sequence[str]
    level: Level
    patients_known: bool
    labelled: bool
    coverage: float
    covariates: Sequence[Covariate] = ()
    failures: Sequence[Row] = ()
    repeats: int = 1

    @classmethod
    def repeated(cls, by_seed: Mapping[int, "Predictions"]) -> "Predictions":
        """Join several seeds' predictions for the same patients, for scoring."""
        parts = [replace(part, name=f"{seed}/{part.name}") for seed, own in by_seed.items() for part in own.parts]
        return replace(next(iter(by_seed.values())), parts=parts, repeats=len(by_seed))

    @property
    def inflation(self) -> float:
        """What variances are multiplied by, to allow for cross-validation. Repeating that does not lessen it."""
        return inflation_of(sum(part.fold is not None for part in self.parts) // self.repeats)

    @property
    def scored_parts(self) -> list[Part]:
        return [part for part in self.parts if part.scored_rows]

    def alone(self, source: str) -> "Predictions":
        """Return the predictions of the `SLIDES` or the `COVARIATES` alone, for scoring."""
        return replace(self, parts=[part.of_source(source) for part in self.parts])

    def scored(self, scoring: ScoringPart) -> list[Scored]:
        return [part.scored(scoring, self.classes) for part in self.scored_parts]

    def names(self, part: Part, sample: Sample) -> Row:
        """Return the columns that say whose row this is."""
        row: Row = {}
        if self.level == "slide":
            row["slide_id"] = sample.id
        if self.level == "patient" or self.patients_known:
            row["case_id"] = sample.patient
        row["fold"] = None if part.fold is None else part.name
        return row
