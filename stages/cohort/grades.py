"""Values that have an order: stages, grades and the usual scales of words."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from wsi_pipeline.stages.cohort.identifiers import folded, whole_number

ROMAN = {"i": 1, "ii": 2, "iii": 3, "iv": 4, "v": 5}
STEP = re.compile(
    r"(?:(?:ajcc |figo |who |isup )?(?:stage|grade group|grade)[ _]?|gg?|(?:y?[pc])?[tnm]|)"
    r"(?P<rank>iv|v|i{1,3}|\d|x)(?P<part>[abc]\d?)?(?: ?\(.*\)| nos)?"
)
SCALES = (
    "none|negative|normal|benign < very low < low|mild|weak < intermediate|medium|moderate|mid|equivocal|borderline"
    " < high|severe|strong|marked|positive|malignant < very high",
    "well < moderate|moderately < poor|poorly < undifferentiated",
)


class Step(NamedTuple):
    """A stage or grade. `Stage IIB` has the rank 2 and the part "b". X, which means not assessed, has no rank."""

    rank: int | None
    part: str


def step_of(value: str) -> Step | None:
    """Read a stage or grade. Anything else gives None."""
    match = STEP.fullmatch(folded(whole_number(value)))
    if not match:
        return None
    rank = None if match["rank"] == "x" else ROMAN.get(match["rank"]) or int(match["rank"])
    return Step(rank, match["part"] or "")


def evident_order(values: Collection[str]) -> list[str] | None:
    """Sort stages or grades, numbers, or the words of one scale. Return None if their order is not plain."""
    for places in (_as_steps(values), _as_numbers(values), *(_on_scale(values, scale) for scale in SCALES)):
        if len(set(places.values())) == len(values):
            return sorted(values, key=places.__getitem__)
    return None


def _as_steps(values: Collection[str]) -> dict[str, Any]:
    steps = {value: step_of(value) for value in values}
    return {value: step for value, step in steps.items() if step and step.rank is not None}


def _as_numbers(values: Collection[str]) -> dict[str, Any]:
    """They may all begin with the same words, as `score 2` and `score 10` do."""
    matches = {value: re.fullmatch(r"(\D*?)(-?\d+(?:\.\d+)?)\+?", folded(value)) for value in values}
    if len({match[1] for match in matches.values() if match}) > 1:
        return {}
    return {value: float(match[2]) for value, match in matches.items() if match}


def _on_scale(values: Collection[str], scale: str) -> dict[str, Any]:
    ranks = {word: rank for rank, words in enumerate(scale.split(" < ")) for word in words.split("|")}
    words = {value: re.sub(r"[ _-](grade|risk|differentiated)$", "", folded(value)) for value in values}
    return {value: ranks[word] for value, word in words.items() if word in ranks}
