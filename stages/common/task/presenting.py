"""The fourth part of a task: its columns, charts and words."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.settings import TrainSettings
    from wsi_pipeline.stages.cohort.samples import Sample
    from wsi_pipeline.stages.common.task.scoring import Scored, ScoringPart
    from wsi_pipeline.stages.evaluate.drawing import Chart
    from wsi_pipeline.stages.evaluate.predictions import Part, Predictions, Row
    from wsi_pipeline.stages.evaluate.settings import EvidenceSettings


class Mistake(NamedTuple):
    """A scored row of a part, how wrong it is, and why."""

    size: float
    part: Part
    row: int
    caption: str


class Call(NamedTuple):
    """A row of the predictions, as a person reads it. A number stays a number, so that it sorts as one."""

    truth: str | float | None
    prediction: str | float
    confidence: float | None = None
    doubtful: bool | None = None
    remark: str = ""
    chances: Mapping[str, float] | None = None


class PresentingPart(ABC):
    """What tables, reports, maps and the viewer ask of a task."""

    def __init__(self, scoring: ScoringPart) -> None:
        self.scoring = scoring

    output_label: ClassVar[str]
    """What the histogram of new slides' predictions shows."""

    @abstractmethod
    def raw_columns(self, output: np.ndarray, classes: Sequence[str]) -> list[Row]:
        """Return an output as columns, with nothing that was fitted to it."""

    @abstractmethod
    def truth_columns(self, sample: Sample) -> Row: ...

    @abstractmethod
    def output_columns(self, part: Part, classes: Sequence[str]) -> list[Row]: ...

    def extra_tables(self, predictions: Predictions) -> dict[str, list[Row]]:
        """Return any tables that go beside the predictions, by name."""
        return {}

    @abstractmethod
    def charts(self, predictions: Predictions) -> list[Chart]:
        """Draw the scored rows, of which there are some."""

    def comparison_charts(self, models: Mapping[str, Sequence[Scored]], classes: Sequence[str]) -> list[Chart]:
        return []

    evidence_unit: ClassVar[str] = "difference from an average tile"

    def evidence_names(self, classes: Sequence[str]) -> list[str]:
        """Name what a tile can be evidence for."""
        return [self.output_label.lower()]

    def evidence(self, outputs: np.ndarray, of_average_tile: np.ndarray) -> np.ndarray:
        """Turn the outputs for single tiles into signed evidence [tiles, names]."""
        return (outputs - of_average_tile)[:, None]

    def strong_evidence(self, predictions: Predictions) -> float | None:
        """Return the evidence that gets the deepest colour on all of a run's slides, if its predictions can tell."""
        return 3 * float(np.concatenate([part.output for part in predictions.parts]).std()) or None

    def evidence_to_show(self, output: np.ndarray, classes: Sequence[str], extras: Mapping[str, Any]) -> str:
        """Choose which of the `evidence_names` a bag's map shows first."""
        return self.evidence_names(classes)[0]

    @abstractmethod
    def call(self, row: Row, predictions: Predictions) -> Call: ...

    @abstractmethod
    def verdict(self, output: np.ndarray, classes: Sequence[str]) -> str:
        """Put one bag's output in a few words."""

    @abstractmethod
    def mistakes(self, part: Part, classes: Sequence[str]) -> Iterable[Mistake]: ...

    def plain_mistakes(self, part: Part, classes: Sequence[str]) -> Iterable[Mistake]:
        """Return those `mistakes` that are more than the error which every prediction has."""
        return self.mistakes(part, classes)

    def is_wrong(self, row: Row) -> bool:
        """Tell whether a row of the predictions is plainly wrong."""
        return False

    def confidence_text(self, scores: Mapping[str, Any], classes: Sequence[str]) -> str:
        """Put `confidence_scores` in words."""
        return ""

    @abstractmethod
    def loss_text(self, settings: TrainSettings) -> str:
        """Name the loss, to follow "trained on"."""

    def penalty_text(self, settings: TrainSettings) -> str:
        """Name any penalty of the task's own, to follow "with"."""
        return ""

    def evidence_text(self, evidence: EvidenceSettings, corrected: bool) -> list[str]:
        """Return sentences on any statistics of the task's own."""
        return []
