"""Reading a column as classes, groups, events or times. None marks a missing value."""

import re
from collections import Counter
from collections.abc import Collection

from wsi_pipeline.stages.cohort.grades import step_of
from wsi_pipeline.stages.cohort.identifiers import folded
from wsi_pipeline.stages.cohort.joining import Column, JoinedTables, SlideValues
from wsi_pipeline.stages.cohort.samples import Notes
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.cohort.spelling import one_spelling, tidy_number, value_key
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import is_missing, is_not_known

_YES_OR_NO = {
    **dict.fromkeys(["1", "true", "t", "yes", "y"], True),
    **dict.fromkeys(["0", "false", "f", "no", "n"], False),
}
# Whether the event happened, in words that fit a column of either polarity.
_CENSORING_WORDS = {"event": True, "uncensored": True, "not censored": True, "censored": False, "no event": False}
_STATUS_WORDS = {
    **dict.fromkeys(["dead", "deceased", "died", "death", "progressed", "progression", "recurred"], True),
    **dict.fromkeys(["recurrence", "relapse", "relapsed", "recurred/progressed"], True),
    **dict.fromkeys(["alive", "living", "diseasefree", "disease free", "disease-free"], False),
    **dict.fromkeys(["no recurrence", "no progression", "no relapse"], False),
}
# What a column's name says that 1 means.
_NAMES_CENSORING = re.compile(r"(?<!un)(?<!not)(?<!not[ _-])cens|cnsr|alive|living|surviv(ed|or)|free$")
_NAMES_AN_EVENT = re.compile(r"(event|dea(d|th)|died|deceased|relapse|recur\w*|progress\w*)(?![ _-]?free)|uncens")


def outcome_column(tables: JoinedTables, name: str, flag: str, labels: LabelSettings, notes: Notes) -> Column:
    """Return the column of the target, or of the event, after `--recode` and `--ignore`."""
    column = tables.column(name, flag)
    renamed: dict[str, str] = {}
    for old, new in labels.renamings:
        if renamed.setdefault(value_key(old), new) != new:
            raise UsageError(f"--recode gives '{old}' two new names. Keep one.")

    def recoded(cell: str) -> str:
        return renamed.get(value_key(cell), cell)

    ignored = set(map(value_key, labels.ignore))
    dropped = {cell for cell in set(column.cells) if cell and {value_key(cell), value_key(recoded(cell))} & ignored}
    slides = column.slides_in({row for row, cell in enumerate(column.cells) if cell in dropped})
    notes.leave_out(slides, f"by --ignore {listing(sorted(dropped))}")
    return column.with_cells(lambda cell: "" if cell in dropped else recoded(cell))


def read_groups(column: Column) -> list[str | None]:
    """Read the names of sites, folds or subgroups."""
    return one_spelling([None if is_missing(cell) else tidy_number(cell) for cell in column.cells])


def read_classes(column: Column, declared: Collection[str], notes: Notes) -> list[str | None]:
    """Read class names, and tell of every spelling that was dropped or joined.

    Args:
        declared: Names that the user gave with --recode or --order. They are classes, whatever they say.
    """
    missing = _missing_classes(set(column.cells)) - set(declared) | {""}
    names = [None if cell in missing else tidy_number(cell) for cell in column.cells]
    classes = one_spelling(names)

    if dropped := Counter(cell for cell in column.cells if cell and cell in missing):
        spellings = listing([f"'{cell}' ({count} rows)" for cell, count in sorted(dropped.items())])
        notes.warnings.append(
            f"{column.place()}: {spellings} read as no label. If one is a class, name it with --recode."
        )
    if joined := {f"'{old}' as '{new}'" for old, new in zip(names, classes, strict=True) if old != new}:
        notes.warnings.append(f"{column.place()}: read {listing(sorted(joined))}. If they differ, rename them.")
    if any(name and name.casefold() == "none" and name not in declared for name in classes):
        notes.warnings.append(f"{column.place()}: 'None' is read as a class. If it means no label, add --ignore None.")
    return classes


def read_events(column: Column, flags_censoring: bool) -> list[bool | None]:
    """Read whether each event happened. The caller declares what 1 means, and the column's name must not deny it."""
    cells = set(column.cells)
    absent = {cell for cell in cells if is_not_known(cell) or cell.casefold() == "none"}
    if any(folded(cell) in {"event", "+"} for cell in cells):
        absent -= {cell for cell in absent if folded(cell) in {"none", "-"}}  # Here these may mean "no event".
    meanings = {cell: _event(cell, flags_censoring) for cell in cells - absent}
    unreadable = [row for row, cell in enumerate(column.cells) if cell in meanings and meanings[cell] is None]
    if unreadable:
        if flags_censoring:
            remedy = "--censored takes 1 (censored) and 0 (event). Give a column such as Dead/Alive as --event."
        else:
            remedy = (
                "--event takes 1 (event) and 0 (censored), yes/no, Dead/Alive or 1:DECEASED. Say what other values "
                "mean, as in --recode 2=event --recode 1=censored."
            )
        raise column.error(unreadable, f"does not say whether the event happened. {remedy}")
    if any(folded(tidy_number(cell)) in _YES_OR_NO for cell in meanings):
        _refuse_reversed_flag(column, flags_censoring)
    return [meanings.get(cell) for cell in column.cells]


def time_columns(tables: JoinedTables, time: str) -> list[str]:
    """Split `--time a,b`, unless one column has that whole name."""
    if tables.has(time):
        return [time]
    return [name.strip() for name in time.split(",") if name.strip()] or [time]


def read_times(tables: JoinedTables, time: str, events: SlideValues, notes: Notes) -> SlideValues:
    """Give each slide the time in the first of the columns that has one.

    Of several columns, the last is the follow-up. That is no date for an event, which came some time after it.
    """
    columns = [tables.column(name, "--time") for name in time_columns(tables, time)]
    times: dict[str, float] = {}
    for column in columns:
        waiting = [slide for slide in events.values if slide not in times]
        found = column.by_slide(column.numbers(), waiting).values
        if column is columns[-1] and len(columns) > 1:
            _refuse_follow_up_first(columns, events, times)
            undated = [slide for slide in found if events.values[slide]]
            notes.leave_out(undated, f"for an event with no time in '{columns[0].name}'")
            found = {slide: value for slide, value in found.items() if not events.values[slide]}
        if negative := [slide for slide, value in found.items() if value < 0]:
            raise UsageError(
                f"{column.place_of_slides(negative)}: a negative time. Correct it, or empty the cell to leave the "
                "patient out."
            )
        times |= found
    return SlideValues(columns[0], times)


def _missing_classes(cells: set[str]) -> set[str]:
    missing = {cell for cell in cells if is_not_known(cell)}
    if any(re.fullmatch(r"\d?\++|\+/-", cell) for cell in cells):  # Beside "+", "-" is a result.
        missing = {cell for cell in missing if not set(cell) <= set("-–")}
    # Among stages or grades, X means that it could not be assessed.
    steps = {cell: step for cell in cells if (step := step_of(cell))}
    if sum(step.rank is not None for step in steps.values()) > 1:
        missing |= {cell for cell, step in steps.items() if step.rank is None}
    return missing


def _event(cell: str, flags_censoring: bool) -> bool | None:
    text = folded(tidy_number(cell))
    if text in _YES_OR_NO:
        return _YES_OR_NO[text] != flags_censoring
    if coded := re.fullmatch(r"([01]) ?: ?(\D.*)", text):
        happened = _YES_OR_NO[coded[1]] != flags_censoring
        in_words = (_CENSORING_WORDS | _STATUS_WORDS).get(coded[2], happened)
        return happened if in_words == happened else None
    return (_CENSORING_WORDS if flags_censoring else _CENSORING_WORDS | _STATUS_WORDS).get(text)


def _refuse_reversed_flag(column: Column, flags_censoring: bool) -> None:
    name = column.name.casefold()
    says_censoring = bool(_NAMES_CENSORING.search(name))
    says_event = bool(_NAMES_AN_EVENT.search(name)) or ("status" in name and not says_censoring)
    if "cens" in name and says_censoring:  # "death_censored" is about censoring.
        says_event = False
    if says_censoring != says_event and says_censoring != flags_censoring:
        given, other = ("--censored", "--event") if flags_censoring else ("--event", "--censored")
        one, zero = ("censored", "event") if flags_censoring else ("event", "censored")
        raise UsageError(
            f"{column.place()}: {given} reads 1 as '{one}', but the column's name says the opposite. Give it as "
            f"{other}. If the name misleads, add --recode 1={one} --recode 0={zero}."
        )


def _refuse_follow_up_first(columns: list[Column], events: SlideValues, times: Collection[str]) -> None:
    """The columns are in the wrong order if the censored have their times in the first, and only events in the last."""
    last = columns[-1]
    filled = last.slides_in({row for row, number in enumerate(last.numbers()) if number is not None})
    in_last = {events.values[slide] for slide in filled if slide in events.values}
    if in_last == {True} and any(not events.values[slide] for slide in times):
        order = ",".join(column.name for column in (last, *columns[:-1]))
        raise UsageError(f"--time takes the times of events first, and the follow-up last. Write --time {order}.")
