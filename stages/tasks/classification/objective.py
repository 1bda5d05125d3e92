"""What classifiers minimise, and multinomial logistic regression. A network's loss, with torch, is in `loss.py`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.stages.aggregate.family import Family, Loss
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.objective import ObjectivePart

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.objective import Objective


def class_weights(classes: Sequence[str], training: Sequence[Sample], balanced: bool) -> list[float]:
    """Return each class's weight in the loss. If `balanced`, every class has the same total."""
    if not balanced:
        return [1.0] * len(classes)
    counts = Counter(sample.label for sample in training)
    return [len(training) / len(counts) / max(counts[name], 1) for name in classes]


@dataclass(frozen=True)
class Multinomial(Family):
    """Multinomial logistic regression, with a weight for each class."""

    kind = "classification"
    classes: Sequence[str]
    weights: Sequence[float]

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def truth(self, samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's class as a row of zeros and a one, and its weight."""
        indices = [self.classes.index(sample.label) for sample in samples]
        return np.eye(self.outputs)[indices], np.array(self.weights)[indices, None]

    def loss(self, samples: Sequence[Sample]) -> Loss:
        truth, weights = self.truth(samples)

        def loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
            chances = self.predict(logits)
            return float(-(weights * truth * np.log(chances + 1e-300)).sum()), weights * (chances - truth)

        return loss

    def predict(self, logits: np.ndarray) -> np.ndarray:
        from scipy.special import softmax

        return softmax(logits, axis=1)

    def link(self, output: np.ndarray) -> np.ndarray:
        logs = np.log(output.clip(min=1e-12))
        return logs - logs.mean(1, keepdims=True)


class ClassificationObjective(ObjectivePart):
    near_chance = 0.65

    def fit_objective(self, classes: Sequence[str], training: Sequence[Sample], settings: TrainSettings) -> "Objective":
        from wsi_pipeline.stages.tasks.classification.loss import CrossEntropy

        return CrossEntropy(classes, class_weights(classes, training, balanced=settings.balance == "loss"))

    def objectives(self) -> "Sequence[type[Objective]]":
        from wsi_pipeline.stages.tasks.classification.loss import CrossEntropy

        return [CrossEntropy]

    def family(self) -> type[Multinomial]:
        return Multinomial

    def fit_family(self, classes: Sequence[str], training: Sequence[Sample], balanced: bool) -> Multinomial:
        return self.family()(list(classes), class_weights(classes, training, balanced))
