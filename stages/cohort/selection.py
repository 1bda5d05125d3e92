"""`--where` and `--exclude-slides`: which rows of the label tables count, and which slides."""

import operator
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wsi_pipeline.stages.cohort.grades import step_of
from wsi_pipeline.stages.cohort.identifiers import match_slides
from wsi_pipeline.stages.cohort.label_tables import LabelTable
from wsi_pipeline.stages.cohort.spelling import value_key
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table, is_missing, plain_text, read_table
from wsi_pipeline.stages.common.tables.cells import as_number, header_key

SIGN = re.compile(r"!=|<=|>=|=|<|>")
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Condition:
    """One `--where`, such as age>=50."""

    column: str
    sign: str
    value: str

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
            raise UsageError(f"--where {self.column}{self.sign}{self.value}: {self.sign} takes a number or a stage.")
        steps = map(step_of, table.column(self.column))
        return [found.rank if found else None for found in steps], step.rank


def condition_columns(where: Sequence[str]) -> list[str]:
    """Return the likely columns of conditions, before any table is at hand."""
    return [SIGN.split(text)[0].strip() for text in where]


def parse_conditions(where: Sequence[str], tables: Sequence[LabelTable]) -> list[Condition]:
    """Read the conditions, and refuse one whose column or value no table has: that is a slip."""
    conditions = [_parse(text, tables) for text in where]
    for condition in conditions:
        holders = [found.table for found in tables if found.table.has(condition.column)]
        names_a_value = condition.sign not in COMPARISONS and condition.value
        if names_a_value and not any(condition.rows_with_value(table) for table in holders):
            present = sorted({cell for table in holders for cell in table.column(condition.column)} - {""})
            raise UsageError(
                f"--where: no row of {holders[0].path} has '{condition.value}' in '{condition.column}'. "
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


def read_exclusions(path: Path, slides: Collection[str]) -> tuple[set[str], list[str]]:
    """Return the slides that `--exclude-slides` lists, and the names in it that are no slide's."""
    table = read_table(path, ["slide_id"], bare_list="slide_id")
    names = set(map(plain_text, table.column("slide_id"))) - {""}
    matched = match_slides(names, slides, str(path))
    return set(matched.values()), sorted(names - matched.keys())


def _parse(text: str, tables: Sequence[LabelTable]) -> Condition:
    """A column's own name may hold a sign, so the longest name that a table has is taken."""
    readings = [Condition(text[: at.start()].strip(), at[0], text[at.end() :].strip()) for at in SIGN.finditer(text)]
    if not readings:
        raise UsageError(f"--where {text}: write it as COLUMN=VALUE, such as sex=female, or use !=, < or >.")
    if not tables:
        raise UsageError(f"--where {text} chooses rows of a label table. Give one with --labels.")
    for condition in reversed(readings):
        if any(found.table.has(condition.column) for found in tables):
            return condition
    names = [name for found in tables for name in found.table.names if name]
    raise UsageError(f"--where: there is no column '{readings[0].column}'. Name one of these: {listing(names, 200)}.")
