"""`--where`, `--exclude-slides` and `--holdout`: which rows of the label tables count, and for what."""

import operator
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from wsi_pipeline.stages.cohort.grades import step_of
from wsi_pipeline.stages.cohort.identifiers import match_slides
from wsi_pipeline.stages.cohort.joining import JoinedTables, MatchedTable
from wsi_pipeline.stages.cohort.label_tables import LabelTable
from wsi_pipeline.stages.cohort.samples import Notes
from wsi_pipeline.stages.cohort.spelling import value_key
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table, is_missing, plain_text, read_table
from wsi_pipeline.stages.common.tables.cells import as_number, header_key

SIGN = re.compile(r"!=|<=|>=|=|<|>")
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Condition:
    """One `--where` or `--holdout`, such as age>=50."""

    column: str
    sign: str
    value: str
    flag: str = "--where"

    def __str__(self) -> str:
        return f"{self.column}{self.sign}{self.value}"

    def rows_meeting_it(self, table: Table) -> set[int]:
        """A missing value differs from every value, and is neither less nor more than any."""
        if self.sign in COMPARISONS:
            numbers, bound = self._as_numbers(table)
            compare = COMPARISONS[self.sign]
            return {row for row, number in enumerate(numbers) if number is not None and compare(number, bound)}
        equal = self.rows_with_value(table)
        return equal if self.sign == "=" else set(range(len(table.rows))) - equal

    def rows_with_value(self, table: Table) -> set[int]:
        cells = table.column(self.column)
        if not self.value:
            return {row for row, cell in enumerate(cells) if is_missing(cell)}
        return {row for row, cell in enumerate(cells) if value_key(cell) == value_key(self.value)}

    def _as_numbers(self, table: Table) -> tuple[list[float | None], float]:
        """Stages and grades compare by their rank."""
        bound = as_number(self.value, ".")
        if bound is not None:
            return table.numbers(self.column), bound
        step = step_of(self.value)
        if not step or step.rank is None:
            raise UsageError(f"{self.flag} {self}: {self.sign} takes a number or a stage.")
        steps = map(step_of, table.column(self.column))
        return [found.rank if found else None for found in steps], step.rank


class Selection(NamedTuple):
    """Some slides, and the tables with just their rows."""

    slides: set[str]
    tables: JoinedTables


def condition_columns(where: Sequence[str]) -> list[str]:
    """Return the likely columns of conditions, before any table is at hand."""
    return [SIGN.split(text)[0].strip() for text in where]


def parse_conditions(where: Sequence[str], tables: Sequence[LabelTable], flag: str = "--where") -> list[Condition]:
    """Read the conditions, and refuse one whose column or value no table has: that is a slip."""
    conditions = [_parse(text, tables, flag) for text in where]
    for condition in conditions:
        holders = [found.table for found in tables if found.table.has(condition.column)]
        names_a_value = condition.sign not in COMPARISONS and condition.value
        if names_a_value and not any(condition.rows_with_value(table) for table in holders):
            present = sorted({cell for table in holders for cell in table.column(condition.column)} - {""})
            raise UsageError(
                f"{flag}: no row of {holders[0].path} has '{condition.value}' in '{condition.column}'. "
                f"It holds {listing(present)}."
            )
    return conditions


def select_rows(label_table: LabelTable, conditions: Sequence[Condition]) -> LabelTable:
    """Keep the rows that meet the conditions on this table's columns. Values of one column under = are alternatives."""
    table = label_table.table
    kept = set(label_table.selected)
    alternatives: dict[str, set[int]] = defaultdict(set)
    for condition in conditions:
        if table.has(condition.column) and condition.sign == "=":
            alternatives[header_key(condition.column)] |= condition.rows_meeting_it(table)
        elif table.has(condition.column):
            kept &= condition.rows_meeting_it(table)
    return replace(label_table, selected=tuple(sorted(kept.intersection(*alternatives.values()))))


def hold_out(
    conditions: Sequence[Condition], everyone: Selection, patient_of: Mapping[str, str], notes: Notes
) -> tuple[Selection, dict[str, Selection]]:
    """Return what is left to train on, and each condition's cohort by its name.

    Training's tables lose the held-out rows, so that not even a spelling in them can shape a model.
    """
    tables = everyone.tables.tables
    held_out = {}
    for name, condition in _by_name(conditions).items():
        rows = [_rows_meeting([condition], matched) for matched in tables]
        slides = {slide for matched, own in zip(tables, rows, strict=True) for slide in _slides_in(matched, own)}
        if not slides:
            raise UsageError(
                f"--holdout {condition}: none of the slides with features meets it. "
                "Check that they have features, and that --where keeps them."
            )
        parts = (matched.only(slides, own) for matched, own in zip(tables, rows, strict=True))
        held_out[name] = Selection(slides, JoinedTables(tuple(parts)))

    aside = {slide for cohort in held_out.values() for slide in cohort.slides}
    patients = {patient_of[slide] for slide in aside if slide in patient_of}
    related = {slide for slide in everyone.slides - aside if patient_of.get(slide) in patients}
    notes.leave_out(related, "as other slides of patients whom --holdout keeps out")
    aside |= related
    unplaced = _unplaced(conditions, everyone.tables, aside)
    notes.leave_out(unplaced, "for having no row in the table that --holdout reads")
    aside |= unplaced

    slides = everyone.slides - aside
    if not any(matched.rows_of_slides(slides) for matched in tables):
        raise UsageError("--holdout leaves no slide to train on. Hold out fewer.")
    remaining = []
    for matched in tables:
        theirs = _rows_meeting(conditions, matched) | matched.rows_of_slides(aside)
        remaining.append(matched.only(slides, set(range(len(matched.table.rows))) - theirs))
    return Selection(slides, JoinedTables(tuple(remaining))), held_out


def _by_name(conditions: Sequence[Condition]) -> dict[str, Condition]:
    """A cohort is called by its value, unless that alone would not say which it is."""
    distinct = {(header_key(one.column), one.sign, value_key(one.value)): one for one in conditions}.values()
    uses = Counter(condition.value for condition in distinct)
    named = {}
    for condition in distinct:
        is_plain = condition.sign == "=" and condition.value and uses[condition.value] == 1
        named[condition.value if is_plain else str(condition)] = condition
    return named


def _rows_meeting(conditions: Sequence[Condition], matched: MatchedTable) -> set[int]:
    table = matched.table
    return {row for one in conditions if table.has(one.column) for row in one.rows_meeting_it(table)}


def _slides_in(matched: MatchedTable, rows: set[int]) -> set[str]:
    return {slide for slide, own in matched.rows_of.items() if not rows.isdisjoint(own)}


def _unplaced(conditions: Sequence[Condition], tables: JoinedTables, aside: set[str]) -> set[str]:
    """Return the slides that may belong to a held-out cohort, since the table which would say so lacks them.

    A table of none but held-out slides is a list of them, and whoever it lacks is for training.
    """
    in_any_table = {slide for matched in tables.tables for slide in matched.rows_of}
    unplaced: set[str] = set()
    for condition in conditions:
        placed = tables.column(condition.column, condition.flag).rows_of.keys()
        if placed - aside:
            unplaced |= in_any_table - placed
    return unplaced - aside


def read_exclusions(path: Path, slides: Collection[str]) -> tuple[set[str], list[str]]:
    """Return the slides that `--exclude-slides` lists, and the names in it that are no slide's."""
    table = read_table(path, ["slide_id"], bare_list="slide_id")
    names = set(map(plain_text, table.column("slide_id"))) - {""}
    matched = match_slides(names, slides, str(path))
    return set(matched.values()), sorted(names - matched.keys())


def _parse(text: str, tables: Sequence[LabelTable], flag: str) -> Condition:
    """A column's own name may hold a sign, so the longest name that a table has is taken."""
    readings = [
        Condition(text[: at.start()].strip(), at[0], text[at.end() :].strip(), flag) for at in SIGN.finditer(text)
    ]
    if not readings:
        raise UsageError(f"{flag} {text}: write it as COLUMN=VALUE, such as sex=female, or use !=, < or >.")
    if not tables:
        raise UsageError(f"{flag} {text} chooses rows of a label table. Give one with --labels.")
    for condition in reversed(readings):
        if any(found.table.has(condition.column) for found in tables):
            return condition
    names = [name for found in tables for name in found.table.names if name]
    raise UsageError(f"{flag}: there is no column '{readings[0].column}'. Name one of these: {listing(names, 200)}.")
