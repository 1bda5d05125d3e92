"""Refusing a setting that would have no effect, so that nobody believes it was applied.

Only what a call itself sets is judged. A config file serves every command, so most of it lies idle in any one.
"""

from collections.abc import Collection, Sequence

from wsi_pipeline.settings.flags import as_typed, flags_of
from wsi_pipeline.settings.sections import Modelling, Settings
from wsi_pipeline.stages.common.errors import UsageError

SLIDE_WORK = ("slides.", "segment.", "tile.", "extract.")
MODELLING = (
    "labels.",
    "split.",
    "network.",
    "train.",
    "evidence.",
    "tune",
    "name",
    "final",
    "learning_curve",
    "compare.seeds",
)
CHOOSING_A_SET = (
    "tile.size",
    "tile.mpp",
    "tile.overlap",
    "extract.extractor",
    "extract.read",
    "extract.stain",
    "extract.colour",
    "extract.precision",
)
MASKS = ("segment.include", "segment.exclude", "segment.review")

SETTINGS_READ: dict[str, tuple[str, ...]] = {
    "run": (*SLIDE_WORK, *MODELLING),
    "demo": (*SLIDE_WORK, *MODELLING),
    "segment": SLIDE_WORK,
    "tile": SLIDE_WORK,
    "extract": SLIDE_WORK,
    "train": (*CHOOSING_A_SET, *MODELLING),
    "compare": (*CHOOSING_A_SET, *MODELLING, "compare."),
    "predict": (*SLIDE_WORK, "evidence."),
    "calibrate": (*SLIDE_WORK, "evidence."),
    "embed": (*SLIDE_WORK, "evidence.same_tile_width"),
    "qc": SLIDE_WORK,
    "explore": CHOOSING_A_SET,
    "select": CHOOSING_A_SET,
    "export_features": CHOOSING_A_SET,
    "clean": CHOOSING_A_SET,
    "doctor": ("extract.",),
}
"""What a command reads beyond its own flags and the settings of jobs, as the beginnings of dotted names."""

READ_BY_LINEAR = (
    "train.seed",
    "train.epochs",
    "train.standardise",
    "train.balance",
    "train.memory_share",
    "train.joint",
)
OF_SURVIVAL = ("train.survival_loss", "train.bins", "train.cox_window", "train.proportional_pull")


def is_for_networks(setting: str) -> bool:
    """Tell whether a setting, by its dotted name, is one of training that `linear` never reads."""
    return setting.startswith("train.") and setting not in READ_BY_LINEAR


def check_command(command: str, given: Collection[str]) -> None:
    """Refuse the settings, given by their dotted names, that a public function never reads."""
    read = ("jobs.", "slurm", *SETTINGS_READ.get(command, ()), *(flag.setting for flag in flags_of(command)))
    _refuse([name for name in given if not name.startswith(read)], f"on `{command.removesuffix('_features')}`")


def check_no_training(settings: Settings) -> None:
    """Refuse what only a training would read, in a `run` that has no labels."""
    _refuse([name for name in settings.set_by_call if name.startswith(MODELLING)], "without --labels and a target")


def check_no_slides(settings: Settings) -> None:
    """Refuse what only the reading of slides would use, in a call on stored features."""
    idle = [name for name in settings.set_by_call if name.startswith(SLIDE_WORK)]
    _refuse([name for name in idle if not name.startswith((*CHOOSING_A_SET, *MASKS))], "on stored features")


def check_training(settings: Settings, models: Sequence[Modelling], options: Collection[str]) -> None:
    """Refuse what none of the models that a call trains would use. `options` are those that their aggregators take."""
    given = settings.set_by_call
    if settings.split.file or settings.split.fold_column:
        _refuse(given & {"split.folds"}, "where --splits or --fold-column gives the folds")
    if not settings.labels.time:
        _refuse(given.intersection(OF_SURVIVAL), "except on survival")
    if settings.compare.seeds and "compare.seeds" in given:
        _refuse(given & {"train.seed"}, "beside --seeds")
        if settings.labels.screen:
            raise UsageError("--seeds repeats the training of one target. Give one --target, or one --seed.")
    if all(model.network.is_linear for model in models):
        if settings.tune:
            raise UsageError(
                "[tune] has no effect on `linear`, which chooses its one setting itself. "
                "Choose another --aggregator, or add --set tune=none."
            )
        _refuse(list(filter(is_for_networks, given)), "on `linear`")
    used = {f"network.{name}" for name in ("aggregator", "zscore", *options)}
    names = " or ".join(dict.fromkeys(f"`{model.network.aggregator}`" for model in models))
    _refuse([name for name in given if name.startswith("network.") and name not in used], f"on {names}")


def refuse_shard(shard: str | None) -> None:
    if shard:
        raise UsageError(
            "--shard sees only part of the cohort. Extract with it, then train or predict once without it."
        )


def _refuse(idle: Collection[str], where: str) -> None:
    if idle:
        raise UsageError(f"{as_typed(min(idle))} has no effect {where}. Leave it out.")
