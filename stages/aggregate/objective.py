"""An objective: a task's head and loss, fitted on one fold's training samples and saved with its model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample


@dataclass(frozen=True)
class Objective(ABC):
    """A network's head and loss for one task. Logits are [samples, outputs] throughout.

    Attributes:
        kind: Its name in a saved model.
        couples_samples: Whether a sample's loss depends on the others in its window, as under Cox's.
    """

    kind: ClassVar[str]
    couples_samples: ClassVar[bool] = False

    @property
    def outputs(self) -> int:
        return 1

    @staticmethod
    def make_head(width: int, outputs: int) -> nn.Module:
        """Return the layer from an embedding to the logits."""
        return nn.Linear(width, outputs)

    @abstractmethod
    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        """Return the mean loss."""

    @abstractmethod
    def predict(self, logits: Tensor) -> Tensor:
        """Return probabilities [samples, classes], or one value or risk a sample."""

    def penalty(self, logits: Tensor, settings: TrainSettings) -> Tensor:
        """Return what training adds to the loss for these logits."""
        # Without it a network memorises its few hundred bags by growing its logits without end.
        return settings.logit_penalty * logits.square().mean()

    def window(self, settings: TrainSettings) -> int | None:
        """Return the bags of one update, or None to go by the size of the cohort."""
        return settings.accumulate

    def learns_from(self, samples: Sequence[Sample]) -> bool:
        """Tell whether this window is worth an update."""
        return True

    def class_index(self, sample: Sample) -> int | None:
        """Return the class that label-aware aggregators train their instance heads on."""
        return None

    def weight(self, sample: Sample) -> float:
        """Return the factor that `loss` gives this sample."""
        return 1.0

    def stratum(self, sample: Sample) -> object:
        """Return the group that balanced sampling evens out."""
        return None

    def groups(self, samples: Sequence[Sample]) -> list[int | None]:
        """Sort samples by outcome, for the search for tiles that explain it. None belongs to no group."""
        return [self.class_index(sample) for sample in samples]

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}
