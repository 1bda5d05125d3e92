"""How a model is trained."""

from typing import Any, Literal

from pydantic import Field

from wsi_pipeline.stages.settings import StageSettings

LARGE_BAG_TILES = 100


class TrainSettings(StageSettings):
    """The training protocol. docs/training.md explains each setting."""

    outside_key = frozenset({"memory_share"})

    seed: int = Field(0, ge=0)
    epochs: int = Field(40, ge=1)
    min_epochs: int = Field(4, ge=1)
    earliest_kept: int = Field(3, ge=1)
    patience: int | None = Field(None, ge=1)
    await_fit: bool | None = None
    stop_on: Literal["loss", "metric"] = "loss"
    optimiser: Literal["adamw", "adam"] = "adamw"
    learning_rate: float = Field(1e-3, gt=0)
    weight_decay: float = Field(0.01, ge=0)
    clip_norm: float | None = Field(1.0, gt=0)
    accumulate: int | None = Field(None, ge=1)
    averaging: int = Field(100, ge=0)
    tile_dropout: float = Field(0.5, ge=0, lt=1)
    branch_gain: float = Field(0.01, gt=0, le=1)
    logit_penalty: float = Field(0.05, ge=0)
    proportional_pull: float = Field(0.5, ge=0)
    standardise: bool = True
    balance: Literal["none", "loss", "sampling"] = "loss"
    survival_loss: Literal["discrete", "cox"] = "discrete"
    bins: int = Field(4, ge=2)
    cox_window: int = Field(32, ge=2)
    memory_share: float = Field(0.5, ge=0, le=1)

    def for_bags(self, typical_tiles: int) -> "TrainSettings":
        """Decide what was left to depend on the size of the bags."""
        if self.await_fit is not None:
            return self
        return self.model_copy(update={"await_fit": self.patience is None and typical_tiles >= LARGE_BAG_TILES})

    def content(self) -> dict[str, Any]:
        """Leave `await_fit` out while it is off, as it is in the keys of runs stored without it."""
        return {name: value for name, value in super().content().items() if name != "await_fit" or value}
