"""How a model is trained."""

from typing import Any, Literal

from pydantic import Field

from wsi_pipeline.stages.settings import StageSettings

LARGE_BAG_TILES = 100
LARGE_BAG_AIDS = ("await_fit", "bfloat16")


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
    bfloat16: bool | None = None
    memory_share: float = Field(0.5, ge=0, le=1)

    def for_bags(self, typical_tiles: int) -> "TrainSettings":
        """Decide what was left to depend on the size of the bags."""
        large = typical_tiles >= LARGE_BAG_TILES
        chosen = {"await_fit": large and self.patience is None, "bfloat16": large}
        return self.model_copy(update={name: value for name, value in chosen.items() if getattr(self, name) is None})

    def content(self) -> dict[str, Any]:
        """Leave the aids for large bags out while they are off, as they are in the keys of runs stored without them."""
        return {name: value for name, value in super().content().items() if name not in LARGE_BAG_AIDS or value}
