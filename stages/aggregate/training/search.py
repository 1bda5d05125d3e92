"""The settings that a search tries. They are drawn before any is scored, so trials are independent and cacheable."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np
from pydantic import AliasChoices, Field, ValidationError, model_validator

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.settings import StageSettings

USUAL_TRIALS = 20
LARGEST_WHOLE_GRID = 50  # Up to this many combinations, all are tried.
MOST_TRIALS = 1000
EXAMPLE = "Give a list such as [0.1, 0.4], or a range such as { low = 1e-4, high = 1e-2 }."


class Range(StageSettings):
    """A range to draw values from.

    Unless `log` says otherwise, a positive range that spans a factor of ten is drawn evenly in its logarithm.
    """

    low: float = Field(validation_alias=AliasChoices("low", "min", "from"))
    high: float = Field(validation_alias=AliasChoices("high", "max", "to"))
    log: bool | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 on a log scale")
        return self

    def distribution(self) -> Any:
        from scipy import stats

        logarithmic = 0 < 10 * self.low <= self.high if self.log is None else self.log
        return stats.loguniform(self.low, self.high) if logarithmic else stats.uniform(self.low, self.high - self.low)


def draw_trials(space: Mapping[str, Any], whole: Collection[str], trials: Any, seed: int) -> list[dict[str, Any]]:
    """Return each trial's values. Asking for more trials keeps the earlier ones.

    Args:
        space: The list or the range that the user gave for each setting.
        whole: The settings that are whole numbers.
        trials: The number of trials as the user gave it, or None.
        seed: That of the draw.
    """
    from sklearn.model_selection import ParameterGrid, ParameterSampler

    choices = {name: _choices(name, given) for name, given in space.items()}
    ranges = {name: choice for name, choice in choices.items() if isinstance(choice, Range)}
    size = math.prod(len(choice) if isinstance(choice, list) else math.inf for choice in choices.values())
    usual = int(size) if size <= LARGEST_WHOLE_GRID else USUAL_TRIALS
    count = usual if trials is None else _count(trials)
    if size <= 100 * MOST_TRIALS:
        grid = ParameterGrid(choices)
        return [grid[index] for index in sorted(np.random.default_rng(seed).permutation(len(grid))[:count].tolist())]
    distributions = {name: within.distribution() for name, within in ranges.items()}
    return [
        trial | {name: _tidy(trial[name], within, name in whole) for name, within in ranges.items()}
        for trial in ParameterSampler(choices | distributions, count, random_state=seed)
    ]


def _choices(name: str, given: Any) -> list[Any] | Range:
    if isinstance(given, Mapping):
        try:
            return Range(**{key.lower(): value for key, value in given.items()})
        except ValidationError as error:
            problem = error.errors()[0]
            cause = " ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ").lower()])
            raise UsageError(f"[tune] {name}: {cause}. {EXAMPLE}") from None
    if isinstance(given, str):  # as --set gives it
        given = [part.strip() for part in given.strip("[]").split(",") if part.strip()]
    values = list(given) if isinstance(given, list | tuple) else [given]
    if not values:
        raise UsageError(f"[tune] {name} has no values. {EXAMPLE}")
    return values


def _count(trials: Any) -> int:
    if not str(trials).isdecimal() or not 1 <= int(trials) <= MOST_TRIALS:
        raise UsageError(f"[tune] has trials = {trials!r}. Give a whole number from 1 to {MOST_TRIALS}.")
    return int(trials)


def _tidy(value: float, within: Range, whole: bool) -> float:
    """Round to three digits, which can be typed into another command that then finds the trial's folds."""
    value = min(max(float(f"{value:.3g}"), within.low), within.high)
    return round(value) if whole else value
