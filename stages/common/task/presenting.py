"""The fourth part of a task: its columns, charts and words."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.settings import TrainSettings
    from wsi_pipeline.stages.cohort.samples import Sample
    from wsi_pipeline.stages.cohort.settings import LabelSettings
    from wsi_pipeline.stages.common.task.scoring import Scored, ScoringPart
    from wsi_pipeline.stages.evaluate.drawing import Chart
    from wsi_pipeline.stages.evaluate.predictions import Confidence, Part, Predictions, Row
    from wsi_pipeline.stages.evaluate.settings import EvidenceSettings


class Mistake(NamedTuple):
    """A scored row of a part, how wrong it is, and why."""

    size: float
    part: Part
    row: int
    caption: str


class Call(NamedTuple):
    """A row of the predictions, as a person reads it. The `order` fields say how words that have an order sort."""

    truth: str | float | None
    prediction: str | float
    confidence: float | None = None
    doubtful: bool | None = None
    remark: str = ""
    chances: Mapping[str, float] | None = None
    truth_order: float | None = None
    prediction_order: float | None = None


class PresentingPart(ABC):
    """What tables, reports, maps and the viewer ask of a task."""

    output_label: ClassVar[str]
    """What one bag's output is called."""
    mistake_rule: ClassVar[str]
    """A sentence that tells a reader which predictions count as `mistakes`."""
    evidence_unit: ClassVar[str] = "difference from an average tile"

    def __init__(self, scoring: ScoringPart) -> None:
        self.scoring = scoring

    # Tables

    @abstractmethod
    def truth_columns(self, sample: Sample) -> Row:
        """Return a sample's outcome as columns."""

    @abstractmethod
    def output_columns(self, part: Part, classes: Sequence[str]) -> list[Row]:
        """Return each of a part's predictions as columns, with its confidence."""

    @abstractmethod
    def raw_columns(self, output: np.ndarray, classes: Sequence[str]) -> list[Row]:
        """Return outputs as columns, with nothing that was fitted to them."""

    def extra_tables(self, predictions: Predictions) -> dict[str, list[Row]]:
        """Return any tables that go beside the predictions, by name."""
        return {}

    # Charts

    @abstractmethod
    def charts(self, predictions: Predictions) -> list[Chart]:
        """Draw the scored rows, of which there are some."""

    def histogram_values(self, part: Part, classes: Sequence[str]) -> tuple[str, np.ndarray]:
        """Return one number for each of a part's predictions, and what those are called."""
        return self.output_label, part.output

    def comparison_charts(
        self, models: Mapping[str, Sequence[Scored]], classes: Sequence[str], evidence: EvidenceSettings
    ) -> list[Chart]:
        """Draw several models' folds together."""
        return []

    @abstractmethod
    def cohorts_chart(self, cohorts: Mapping[str, Predictions]) -> Chart:
        """Draw one model's cohorts in one figure. Each has scored rows."""

    @abstractmethod
    def calibration_charts(self, cohorts: Mapping[str, Predictions]) -> dict[str, Chart]:
        """Draw, for each of those cohorts, what was predicted against what came true."""

    # Evidence of single tiles

    def evidence_names(self, classes: Sequence[str]) -> list[str]:
        """Name what a tile can be evidence for."""
        return [self.output_label.lower()]

    def evidence(self, outputs: np.ndarray, of_average_tile: np.ndarray) -> np.ndarray:
        """Turn the outputs for single tiles into signed evidence [tiles, names]."""
        return (outputs - of_average_tile)[:, None]

    def strong_evidence(self, predictions: Predictions) -> float | None:
        """Return the evidence that gets the deepest colour on all of a run's slides, if its predictions can tell."""
        outputs = np.concatenate([part.output for part in predictions.parts])
        return 3 * float(outputs.std()) or None

    def evidence_to_show(self, output: np.ndarray, classes: Sequence[str], extras: Mapping[str, Any]) -> str:
        """Choose which of the `evidence_names` a bag's map shows first."""
        return self.evidence_names(classes)[0]

    # Words about predictions

    @abstractmethod
    def call(self, row: Row, predictions: Predictions) -> Call:
        """Read a row of the table of predictions."""

    @abstractmethod
    def verdict(self, output: np.ndarray, classes: Sequence[str], confidence: Confidence) -> str:
        """Put one bag's output in a few words, as its row of the table has it."""

    @abstractmethod
    def case_confidence(self, part: Part, row: int, predictions: Predictions, metrics: Mapping[str, Any]) -> list[str]:
        """Say in a sentence or two how sure one of a part's predictions is. `metrics` are the model's, if known."""

    @abstractmethod
    def mistakes(self, part: Part, classes: Sequence[str]) -> Iterable[Mistake]:
        """Return the scored rows that are plainly wrong."""

    def confidence_text(self, scores: Mapping[str, Any], classes: Sequence[str]) -> str:
        """Put `confidence_scores` in words."""
        return ""

    # Words about the model

    @abstractmethod
    def describe_target(self, labels: LabelSettings, classes: Sequence[str]) -> str:
        """Say in a few words what is predicted."""

    @abstractmethod
    def describe_in_aggregate(self, samples: Sequence[Sample], classes: Sequence[str]) -> str:
        """Sum a cohort's outcomes up for a model card. No figure may be one patient's."""

    @abstractmethod
    def describe_outputs(self, classes: Sequence[str], confidence: Confidence, evidence: EvidenceSettings) -> list[str]:
        """Explain the columns of the predictions, for a model card."""

    @abstractmethod
    def loss_text(self, settings: TrainSettings) -> str:
        """Name the loss, to follow "trained on"."""

    def penalty_text(self, settings: TrainSettings) -> str:
        """Name any penalty of the task's own, to follow "with"."""
        return ""

    def evidence_text(self, evidence: EvidenceSettings, corrected: bool) -> list[str]:
        """Return the methods' sentences on the task's own statistics. `corrected` is for cross-validation."""
        return []
