"""The settings that `[tune]` tries."""

from typing import TypeVar, get_args

from wsi_pipeline.settings.config import Values, changed, flatten
from wsi_pipeline.settings.sections import FIELDS, Modelling
from wsi_pipeline.stages.aggregate.training.search import draw_trials
from wsi_pipeline.stages.common.errors import UsageError

AnySettings = TypeVar("AnySettings", bound=Modelling)
FIXED = {
    "network.aggregator": "To choose among aggregators, use --aggregator auto or `compare`.",
    "train.seed": "It draws the folds; `compare --seeds` repeats a training.",
}


def trials_of(settings: AnySettings) -> list[tuple[Values, AnySettings]]:
    """Return each trial's values, and the settings that they make."""
    given = dict(settings.tune)
    counts = [given.pop(key) for key in settings.tune if key.lower() == "trials"]
    if not (space := flatten(given, "[tune]", bare=False)):
        if counts:
            raise UsageError("[tune] names no setting to try. Add one, such as learning_rate = [1e-4, 1e-3].")
        return []
    for name in space:
        if name in FIXED or not name.startswith(("network.", "train.")):
            raise UsageError(f"[tune] cannot vary {name}. {FIXED.get(name, 'Only train and network settings can.')}")
    whole = [name for name, values in space.items() if _is_whole(name, values)]
    plain = settings.model_copy(update={"tune": {}})
    drawn = draw_trials(space, whole, counts[-1] if counts else None, settings.train.seed)
    return [(values, changed(plain, values, "[tune]")) for values in drawn]  # type: ignore[arg-type,misc]


def _is_whole(name: str, values: object) -> bool:
    """An option of a user's aggregator has no declared type, so its bounds tell."""
    if name in FIELDS:
        return int in (FIELDS[name].annotation, *get_args(FIELDS[name].annotation))
    return isinstance(values, dict) and not any(isinstance(bound, float) for bound in values.values())
