"""The settings that `[tune]` tries."""

from typing import NamedTuple, get_args

from wsi_pipeline.settings.config import Values, changed, flatten
from wsi_pipeline.settings.sections import FIELDS, Settings
from wsi_pipeline.stages.aggregate.training.search import draw_trials
from wsi_pipeline.stages.common.errors import UsageError

NOT_TUNED = {
    "network.aggregator": "To choose among aggregators, use --aggregator auto or `compare`.",
    "train.joint": "Train the screen with and without --joint.",
    "train.seed": "It draws the folds; --seeds repeats a training.",
}


class Trial(NamedTuple):
    """The values that were drawn for one trial, and the whole settings that they make."""

    values: Values
    settings: Settings


def trials_of(settings: Settings) -> list[Trial]:
    """Return the trials of `[tune]`, or none if there is no such section."""
    ranges = {name: value for name, value in settings.tune.items() if name.lower() != "trials"}
    count = next((value for name, value in settings.tune.items() if name.lower() == "trials"), None)
    space = flatten(ranges, "[tune]", bare=False)
    if not space:
        if count is not None:
            raise UsageError("[tune] names no setting to try. Add one, such as learning_rate = [1e-4, 1e-3].")
        return []
    for name in space:
        if name in NOT_TUNED or not name.startswith(("network.", "train.")):
            reason = NOT_TUNED.get(name, "Only train and network settings can.")
            raise UsageError(f"[tune] cannot vary {name}. {reason}")
    whole_numbers = [name for name, values in space.items() if _takes_whole_numbers(name, values)]
    untuned = settings.model_copy(update={"tune": {}})
    drawn = draw_trials(space, whole_numbers, count, settings.train.seed)
    return [Trial(values, changed(untuned, values, "[tune]")) for values in drawn]


def _takes_whole_numbers(name: str, values: object) -> bool:
    """An option of a user's aggregator has no declared type, so its bounds tell."""
    if name in FIELDS:
        return int in (FIELDS[name].annotation, *get_args(FIELDS[name].annotation))
    return isinstance(values, dict) and not any(isinstance(bound, float) for bound in values.values())
