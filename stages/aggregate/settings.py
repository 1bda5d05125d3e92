"""How a model is trained."""

from typing import Annotated, Any, Literal

from pydantic import Field

from wsi_pipeline.stages.common.settings import Flag, StageSettings

LARGE_BAG_TILES = 100
LARGE_BAG_MIXER_GAIN = 0.5
LARGE_BAG_EPOCH_TILES = 65_536
AIDS = ("epoch_tiles", "witnesses", "mixer_gain", "bfloat16", "floor_share", "joint")
"""The settings that 0 or false turns off, and that are then in no key."""


class TrainSettings(StageSettings):
    """The training protocol. docs/training.md gives the reasons for it."""

    outside_key = frozenset({"memory_share"})

    seed: Annotated[int, Flag("Training", "N")] = Field(
        0, ge=0, description="The seed of the training and, without --split-seed, of the folds."
    )
    epochs: Annotated[int, Flag("Training", "N")] = Field(40, ge=1, description="The most epochs that a fold may take.")
    joint: Annotated[bool, Flag("Training")] = Field(
        False, description="Train one aggregator for all of a screen's targets, with a head for each."
    )
    min_epochs: int = Field(4, ge=1, description="The fewest epochs before early stopping may end a fold.")
    earliest_kept: int = Field(3, ge=1, description="The first epoch whose weights may be kept.")
    patience: int | None = Field(
        None,
        ge=1,
        description="The epochs to wait for a better validation result. Unset, it depends on the cohort's size.",
    )
    stop_on: Literal["loss", "metric"] = Field(
        "loss", description="Keep the epoch with the best validation loss, or the best validation metric."
    )
    optimiser: Literal["adamw", "adam"] = Field("adamw", description="The optimiser.")
    learning_rate: float = Field(1e-3, gt=0, description="The optimiser's learning rate.")
    weight_decay: float = Field(0.01, ge=0, description="The weight decay, which applies to matrices only.")
    clip_norm: float | None = Field(
        1.0, gt=0, description="Gradients are clipped to this norm, times their class weight; none turns that off."
    )
    accumulate: int | None = Field(
        None, ge=1, description="The bags in each optimiser step. Unset, it is 1 to 16, for about 40 steps an epoch."
    )
    averaging: int = Field(
        100,
        ge=0,
        description="How many steps the moving average of the weights, which is what is saved, reaches back.",
    )
    tile_dropout: float = Field(
        0.5, ge=0, lt=1, description="The share of a bag's tiles hidden at each training step. At least four stay."
    )
    epoch_tiles: int | None = Field(
        None,
        ge=0,
        description="The tiles that an epoch samples from all bags, though at least 128 from each; 0 takes whole bags. "
        "Unset, it is 65,536 for large bags.",
    )
    floor_share: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The share of a ridge model of the bag's mean in a network's logits; 0 leaves the network alone. "
        "Unset, each fold's validation patients decide.",
    )
    branch_gain: float = Field(
        0.01,
        gt=0,
        le=1,
        description="Scales the initial weights and learning rate of the layers that end a residual branch.",
    )
    mixer_gain: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The least gain of DeltaMIL's mixer where tiles have coordinates. Unset, it is 0.5 for large bags.",
    )
    witnesses: bool | None = Field(
        None, description="Search for small lesions, and start training from any found. Unset, it is on for large bags."
    )
    logit_penalty: float = Field(0.05, ge=0, description="The weight of the mean squared logit in the loss.")
    proportional_pull: float = Field(
        0.5, ge=0, description="For discrete survival, the weight in the loss of the logits' variance over time bins."
    )
    standardise: bool = Field(True, description="Centre and scale each feature by the training bags.")
    balance: Literal["none", "loss", "sampling"] = Field(
        "loss", description="Balance classes by weights in the loss, by sampling, or not at all."
    )
    survival_loss: Literal["discrete", "cox"] = Field(
        "discrete", description="Train survival with discrete hazards, or with Cox's partial likelihood."
    )
    bins: int = Field(4, ge=2, description="The number of time bins of the discrete survival loss.")
    cox_window: int = Field(32, ge=2, description="The number of patients in each step's risk sets under the Cox loss.")
    bfloat16: bool | None = Field(
        None, description="Train in bfloat16 where the processor has it natively. Unset, it is on for large bags."
    )
    memory_share: float = Field(
        0.5,
        ge=0,
        le=1,
        description="The share of the job's memory, and of a GPU's, that may hold bags. The rest are read as needed.",
    )

    def for_bags(self, typical_tiles: int) -> "TrainSettings":
        """Decide the settings that were left to depend on the size of the bags."""
        large = typical_tiles >= LARGE_BAG_TILES
        usual = {
            "epoch_tiles": LARGE_BAG_EPOCH_TILES if large else 0,
            "witnesses": large,
            "mixer_gain": LARGE_BAG_MIXER_GAIN if large else 0.0,
            "bfloat16": large,
        }
        return self.model_copy(update={name: value for name, value in usual.items() if getattr(self, name) is None})

    def content(self) -> dict[str, Any]:
        """Return the settings that change the result. An aid that is off changes nothing."""
        return {name: value for name, value in super().content().items() if value != 0 or name not in AIDS}
