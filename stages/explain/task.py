"""What explanations ask of a task: its words, and the scale of its evidence."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions, Row
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.evaluate.task import EvaluationTask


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


class ExplanationTask(EvaluationTask):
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
