"""Telling when two cells are one value: a class, a site, a fold or a patient that was spelt in two ways."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from wsi_pipeline.stages.cohort.identifiers import folded, whole_number

_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])")


def tidy_number(cell: str) -> str:
    """Write 1.0 as 1, and 1.50 and 1,5 as 1.5. Anything but a number stays as it is."""
    decimal = re.fullmatch(r"(-?\d+)(?:\.(\d*[1-9])0*|,([1-9]|\d[1-9])0?)", cell)
    if decimal and len(cell.partition(",")[2]) < 3:  # 1,250 may be a thousand and more.
        return f"{decimal[1]}.{decimal[2] or decimal[3]}"
    return whole_number(cell)


def value_key(cell: str) -> str:
    """Return what the spellings of one value share: `MSI-H`, `msi h` and `MSI_H.` give the same."""
    return _BETWEEN_LETTERS.sub("", folded(tidy_number(cell))).rstrip(".")


def one_spelling(names: Sequence[str | None], key: Callable[[str], str] = value_key) -> list[str | None]:
    """Give the names that share a key their commonest spelling. None stays None."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for name, count in Counter(names).items():
        if name is not None:
            spellings[key(name)][name] = count
    chosen = {name: max(sorted(counts), key=counts.__getitem__) for counts in spellings.values() for name in counts}
    return [None if name is None else chosen[name] for name in names]
