"""The interface of a task, such as classification or survival. Each package of `stages/tasks` answers it."""

from dataclasses import dataclass

from wsi_pipeline.stages.common.task.objective import ObjectivePart
from wsi_pipeline.stages.common.task.outcome import OutcomePart
from wsi_pipeline.stages.common.task.presenting import PresentingPart
from wsi_pipeline.stages.common.task.scoring import ScoringPart


@dataclass(frozen=True)
class Task:
    """One kind of thing to predict, as its four parts."""

    name: str
    outcome: OutcomePart
    objective: ObjectivePart
    scoring: ScoringPart
    presenting: PresentingPart
