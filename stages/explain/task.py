"""What explanations ask of a task: its words."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.evaluate.predictions import Part, Row
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.evaluate.task import EvaluationTask


class Mistake(NamedTuple):
    """A scored row of a part, how wrong it is, and why."""

    size: float
    part: Part
    row: int
    caption: str


class ExplanationTask(EvaluationTask):
    @abstractmethod
    def verdict(self, output: np.ndarray, classes: Sequence[str]) -> str:
        """Put one bag's output in a few words."""

    @abstractmethod
    def mistakes(self, part: Part, classes: Sequence[str]) -> Iterable[Mistake]: ...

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
