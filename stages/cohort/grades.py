"""Values that have an order: stages, grades and the usual scales of words."""

import re
from collections.abc import Collection

from wsi_pipeline.stages.cohort.identifiers import folded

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


def step_of(value: str) -> tuple[int | None, str] | None:
    """Read `Stage IIB` as (2, "b"). X, which means not assessed, has no rank. Anything else gives None."""
    if not (match := STEP.fullmatch(folded(value))):
        return None
    return None if (rank := match["rank"]) == "x" else ROMAN.get(rank) or int(rank), match["part"] or ""


def evident_order(values: Collection[str]) -> list[str] | None:
    """Sort numbers, stages or grades, or the words of one scale. Return None if their order is not plain."""
    numbers = {value: re.fullmatch(r"(\D*?)(-?\d+(?:\.\d+)?)\+?", folded(value)) for value in values}
    candidates: list[dict[str, object]] = [
        {value: (step := step_of(value)) and step[0] is not None and step for value in values}
    ]
    if len({match and match[1] for match in numbers.values()}) == 1:
        candidates.append({value: match and (float(match[2]),) for value, match in numbers.items()})
    for scale in SCALES:
        ranks = {word: (rank,) for rank, words in enumerate(scale.split(" < ")) for word in words.split("|")}
        candidates.append({v: ranks.get(re.sub(r"[ _-](grade|risk|differentiated)$", "", folded(v))) for v in values})
    for keys in candidates:
        if all(keys.values()) and len(set(keys.values())) == len(keys):
            return sorted(values, key=keys.__getitem__)  # type: ignore[arg-type]
    return None
