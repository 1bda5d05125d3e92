"""Summaries that are too coarse to be any one patient's value, so that a model which holds them can be shared."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

LEVELS = (0.1, 0.3, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.975, 0.99)
STEPS_IN_SPREAD = 20


def decimals_for(values: np.ndarray) -> int:
    """Return the decimal places that leave 20 to 200 steps between the values' quartiles."""
    low, high = np.percentile(values, [25, 75])
    spread = (high - low) or values.std() or 1.0
    return -math.floor(math.log10(spread / STEPS_IN_SPREAD))


def coarse_median(values: np.ndarray) -> float:
    return round(float(np.median(values)), decimals_for(values))


def two_figures(value: float, to_whole: Callable[[float], int] = round) -> float:
    """Round to two significant figures: to the nearest, or with `math.floor` or `math.ceil`."""
    if value == 0:
        return 0.0
    decimals = 1 - math.floor(math.log10(abs(value)))
    return round(to_whole(round(value * 10.0**decimals, 9)) / 10.0**decimals, decimals)


def patients_needed(level: float) -> int:
    """Return the fewest patients from whose scores a bound at this level can be taken: 9 for 0.9."""
    return math.ceil(level / (1 - level) - 1e-9)


@dataclass(frozen=True)
class LowerBounds:
    """For each level, a value that a new patient's score exceeds with at least that chance.

    Of n scores, the ⌈(n + 1) · level⌉-th highest is such a bound, as in conformal prediction. It is rounded down.
    A level above n / (n + 1) has no bound, and its value is None.
    """

    levels: list[float]
    values: list[float | None]

    @classmethod
    def fit(cls, scores: np.ndarray, asked: float | None = None, spare: int = 0) -> "LowerBounds":
        """Take one score a patient. The `asked` level is stored too, so that it needs no interpolation.

        Each bound is taken `spare` patients lower than it need be, as far as there are any.
        """
        count = len(scores)
        highest_level = math.floor(1000 * count / (count + 1)) / 1000
        levels = sorted({*LEVELS, highest_level or LEVELS[0], asked or LEVELS[0]})
        descending = np.sort(scores)[::-1]
        decimals = decimals_for(scores) if count else 0
        values: list[float | None] = []
        for level in levels:
            rank = max(math.ceil((count + 1) * level - 1e-9), 1)
            values.append(_just_below(descending[min(rank + spare, count) - 1], decimals) if rank <= count else None)
        return cls(levels, values)

    def _known(self) -> dict[float, float]:
        return {level: value for level, value in zip(self.levels, self.values, strict=True) if value is not None}

    @property
    def highest_level(self) -> float:
        """The highest level that has a bound."""
        return max(self._known(), default=0.0)

    def at(self, level: float) -> float | None:
        """Return the bound at any level, or None if there were too few patients for it."""
        if level > self.highest_level:
            return None
        known = self._known()
        return float(np.interp(level, list(known), list(known.values())))


def _just_below(value: float, decimals: int) -> float:
    steps = math.ceil(value * 10.0**decimals - 1e-6) - 1
    return round(steps / 10.0**decimals, decimals)
