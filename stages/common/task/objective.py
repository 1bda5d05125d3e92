"""The second part of a task: what its models are trained to minimise."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.family import Family
    from wsi_pipeline.stages.aggregate.objective import Objective
    from wsi_pipeline.stages.aggregate.settings import TrainSettings
    from wsi_pipeline.stages.cohort.samples import Sample


class ObjectivePart(ABC):
    """What training asks of a task. Only `fit_objective` and `objectives` import torch."""

    near_chance: ClassVar[float]
    """The validation score below which a network has found nothing yet."""

    @abstractmethod
    def fit_objective(self, classes: Sequence[str], training: Sequence[Sample], settings: TrainSettings) -> Objective:
        """Choose a network's loss, and fit its class weights, scale or bins on the `training` samples."""

    @abstractmethod
    def objectives(self) -> Sequence[type[Objective]]:
        """Return every kind of objective that a saved model of this task may have."""

    def shareable(self, objective: Mapping[str, Any]) -> dict[str, Any]:
        """Return an objective's description without any value that may be one patient's."""
        return dict(objective)

    @abstractmethod
    def family(self) -> type[Family]:
        """Return the task as a generalised linear model."""

    def fit_family(self, classes: Sequence[str], training: Sequence[Sample], balanced: bool) -> Family:
        """Fit the linear model's class weights or scale. With `balanced`, every class has the same total weight."""
        return self.family()()
