"""What survival models minimise, and Cox regression. A network's losses are in `loss.py`, as they need torch."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wsi_pipeline.stages.aggregate.family import Family, Loss
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.objective import ObjectivePart
from wsi_pipeline.stages.tasks.survival.outcome import times_and_events

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.objective import Objective


class ProportionalHazards(Family):
    """Cox regression, with Breslow's handling of ties."""

    kind = "cox"

    def loss(self, samples: Sequence[Sample]) -> Loss:
        times, had_event = times_and_events(samples)
        events = had_event.astype(float)
        step_of = np.unique(times, return_inverse=True)[1]
        deaths = np.bincount(step_of, events)

        def loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
            risks = logits[:, 0] - logits.max()
            hazards = np.exp(risks)
            at_risk = np.bincount(step_of, hazards)[::-1].cumsum()[::-1] + 1e-300
            slopes = hazards * (deaths / at_risk).cumsum()[step_of] - events
            return float(deaths @ np.log(at_risk) - events @ risks), slopes[:, None]

        return loss


class SurvivalObjective(ObjectivePart):
    near_chance = 0.55

    def fit_objective(self, classes: Sequence[str], training: Sequence[Sample], settings: TrainSettings) -> "Objective":
        from wsi_pipeline.stages.tasks.survival.loss import fit_objective

        return fit_objective(training, settings)

    def objectives(self) -> "Sequence[type[Objective]]":
        from wsi_pipeline.stages.tasks.survival.loss import Cox, DiscreteSurvival

        return [DiscreteSurvival, Cox]

    def shareable(self, objective: Mapping[str, Any]) -> dict[str, Any]:
        """The edges of the time bins are patients' event times, and only training needs them."""
        return {name: [] if name == "edges" else value for name, value in objective.items()}

    def family(self) -> type[ProportionalHazards]:
        return ProportionalHazards
