"""The settings that a search tries. They are drawn before any is scored, so trials are independent and cacheable."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np
from pydantic import AliasChoices, Field, ValidationError, model_validator

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.settings import StageSettings

USUAL_TRIALS, LARGEST_WHOLE_GRID, MOST_TRIALS = 20, 50, 1000
EXAMPLE = "Give a list such as [0.1, 0.4], or a range such as { low = 1e-4, high = 1e-2 }."


class Range(StageSettings):
    """Unless `log` says otherwise, a positive range that spans a factor of ten is drawn evenly in its logarithm."""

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
    """Return each trial's values. Settings in `whole` are whole numbers. More `trials` keep the earlier ones."""
    from sklearn.model_selection import ParameterGrid, ParameterSampler

    choices = {name: _choices(name, given) for name, given in space.items()}
    ranges = {name: each for name, each in choices.items() if isinstance(each, Range)}
    size = math.prod(len(each) if isinstance(each, list) else math.inf for each in choices.values())
    count = _count(trials) if trials is not None else int(size) if size <= LARGEST_WHOLE_GRID else USUAL_TRIALS
    if size <= 100 * MOST_TRIALS:
        grid = ParameterGrid(choices)
        return [grid[index] for index in sorted(np.random.default_rng(seed).permutation(len(grid))[:count].tolist())]
    drawn = ParameterSampler(choices | {n: each.distribution() for n, each in ranges.items()}, count, random_state=seed)
    return [trial | {name: _tidy(trial[name], each, name in whole) for name, each in ranges.items()} for trial in drawn]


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
    if not (values := list(given) if isinstance(given, list | tuple) else [given]):
        raise UsageError(f"[tune] {name} has no values. {EXAMPLE}")
    return values


def _count(trials: Any) -> int:
    if not str(trials).isdecimal() or not 1 <= int(trials) <= MOST_TRIALS:
        raise UsageError(f"[tune] has trials = {trials!r}. Give a whole number from 1 to {MOST_TRIALS}.")
    return int(trials)


def _tidy(value: float, within: Range, whole: bool) -> float:
    """Three digits can be typed into another command, which then finds the trial's folds."""
    value = min(max(float(f"{value:.3g}"), within.low), within.high)
    return round(value) if whole else value
