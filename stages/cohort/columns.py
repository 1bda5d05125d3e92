"""Reading one column as names, classes, times or events. None marks a missing value."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from wsi_pipeline.stages.cohort.identifiers import folded
from wsi_pipeline.stages.common.errors import listing
from wsi_pipeline.stages.common.tables import MAYBE_MISSING, Table, is_missing, lines_text

_FLAGS = dict.fromkeys(["1", "true", "t", "yes", "y"], True) | dict.fromkeys(["0", "false", "f", "no", "n"], False)
# Whether the event happened, in words that fit a column of either polarity.
_CENSORING_WORDS = {"event": True, "uncensored": True, "not censored": True, "censored": False, "no event": False}
_STATUS_WORDS = (
    dict.fromkeys(["dead", "deceased", "died", "death", "progressed", "progression", "recurred"], True)
    | dict.fromkeys(["recurrence", "relapse", "relapsed", "recurred/progressed"], True)
    | dict.fromkeys(["alive", "living", "diseasefree", "disease free", "disease-free"], False)
    | dict.fromkeys(["no recurrence", "no progression", "no relapse"], False)
)


def read_patients(table: Table, column: str) -> list[str | None]:
    """Read patient ids. Spellings that differ only in letter case are one patient."""
    cells = table.column(column)
    return _one_spelling([None if is_missing(cell) or cell.casefold() in MAYBE_MISSING else cell for cell in cells])


def read_groups(table: Table, column: str) -> list[str | None]:
    """Read the names of sites or folds."""
    return _one_spelling([None if is_missing(cell) else _tidy_number(cell) for cell in table.column(column)])


def read_classes(table: Table, column: str, warnings: list[str]) -> list[str | None]:
    """Read class names, and warn of every spelling that was dropped, joined or kept in doubt."""
    cells = table.column(column)
    signs = any(re.fullmatch(r"\d?\++|\+/-", cell) for cell in cells)  # beside "+", "-" is a result
    names = [None if is_missing(cell) and not (signs and set(cell) <= set("-–") and cell) else cell for cell in cells]
    tidy = [name and _tidy_number(name) for name in names]
    if table.delimiter == ";":
        tidy = [name and re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", name) for name in tidy]
    classes = _one_spelling(tidy)

    where = f"{table.path}, column '{column}'"
    if dropped := Counter(cell for cell, name in zip(cells, names, strict=True) if cell and name is None):
        spellings = listing([f"'{cell}' ({count} rows)" for cell, count in sorted(dropped.items())])
        warnings.append(f"{where}: {spellings} read as no label. If that is a class, rename it.")
    if joined := {f"'{old}' as '{new}'" for old, new in zip(tidy, classes, strict=True) if old != new}:
        warnings.append(f"{where}: read {listing(sorted(joined))}. If these are different classes, rename them.")
    for name in sorted({name for name in classes if name and name.casefold() in MAYBE_MISSING}):
        warnings.append(f"{where}: '{name}' is read as a class. If it means no label, empty those cells.")
    return classes


def time_columns(table: Table, time: str) -> list[str]:
    """Split `--time a,b`, unless one column has that whole name."""
    return [time] if table.has(time) else [name.strip() for name in time.split(",") if name.strip()] or [time]


def read_times(table: Table, time: str, events: Sequence[bool | None], warnings: list[str]) -> list[float | None]:
    """Read each row's time from the first of the columns that has a value."""
    first, *others = time_columns(table, time)
    times = table.numbers(first)
    firsts = list(times)
    for column in others:
        times = [later if time is None else time for time, later in zip(times, table.numbers(column), strict=True)]

    borrowed = [row for row, event in enumerate(events) if event and firsts[row] is None and times[row] is not None]
    if borrowed:
        warnings.append(
            f"{table.path}, {lines_text([table.lines[row] for row in borrowed])}: an event with no '{first}' "
            "takes its time from a later --time column."
        )
    return times


def read_events(table: Table, column: str, flags_censoring: bool, warnings: list[str]) -> list[bool | None]:
    """Read whether each event happened. The caller declares what 1 means; nothing is guessed."""
    cells = table.column(column)
    absent = {cell for cell in cells if is_missing(cell) or cell.casefold() in MAYBE_MISSING}
    if any(folded(cell) in {"event", "+"} for cell in cells):
        absent -= {cell for cell in absent if folded(cell) in {"none", "-"}}  # here these may mean "no event"
    meanings = {cell: _event(cell, flags_censoring) for cell in set(cells) - absent}
    if unknown := [row for row, cell in enumerate(cells) if cell in meanings and meanings[cell] is None]:
        if flags_censoring:
            remedy = "--censored takes 1 (censored) and 0 (event). Give a column such as Dead/Alive as --event."
        else:
            remedy = "--event takes 1 (event) and 0 (censored), yes/no, Dead/Alive or 1:DECEASED. Recode the column."
        raise table.error(column, unknown, f"does not say whether the event happened. {remedy}")

    has_flags = any(folded(_tidy_number(cell)) in _FLAGS for cell in meanings)
    says_censoring = "cens" in column.casefold()
    says_event = not says_censoring and re.search("event|dea(d|th)|status", column.casefold())
    if has_flags and (says_event if flags_censoring else says_censoring):
        meaning, other = ("censored", "--event") if flags_censoring else ("the event happened", "--censored")
        warnings.append(
            f"{table.path}, column '{column}': 1 is read as '{meaning}', though the name suggests the opposite. "
            f"If that is wrong, give the column as {other}."
        )
    return [meanings.get(cell) for cell in cells]


def _event(cell: str, flags_censoring: bool) -> bool | None:
    text = folded(_tidy_number(cell))
    words = _CENSORING_WORDS if flags_censoring else _CENSORING_WORDS | _STATUS_WORDS
    if text in _FLAGS:
        return _FLAGS[text] != flags_censoring
    if coded := re.fullmatch(r"([01]) ?: ?(\D.*)", text):
        happened = _FLAGS[coded[1]] != flags_censoring
        return happened if (_CENSORING_WORDS | _STATUS_WORDS).get(coded[2], happened) == happened else None
    return words.get(text)


def _tidy_number(cell: str) -> str:
    """Write 1.0 and 1,0 as 1: one empty cell makes pandas save a whole column of integers that way."""
    return re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", cell)


def _one_spelling(names: Sequence[str | None]) -> list[str | None]:
    """Give names that differ only in letter case, spacing or a closing full stop their commonest spelling."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for name in names:
        if name is not None:
            spellings[folded(name).rstrip(".")][name] += 1
    chosen = {key: max(sorted(counts), key=counts.__getitem__) for key, counts in spellings.items()}
    return [None if name is None else chosen[folded(name).rstrip(".")] for name in names]
