"""Cox regression, with Breslow's handling of ties."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.aggregate.family import Family, Loss
from wsi_pipeline.stages.cohort.samples import Sample


class ProportionalHazards(Family):
    def loss(self, samples: Sequence[Sample]) -> Loss:
        events = np.array([sample.event for sample in samples], float)
        _, step = np.unique(np.array([sample.time for sample in samples], float), return_inverse=True)
        deaths = np.bincount(step, events)

        def loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
            risks = logits[:, 0] - logits.max()
            hazards = np.exp(risks)
            at_risk = np.bincount(step, hazards)[::-1].cumsum()[::-1] + 1e-300
            slopes = hazards * (deaths / at_risk).cumsum()[step] - events
            return float(deaths @ np.log(at_risk) - events @ risks), slopes[:, None]

        return loss
