"""The label tables, joined: any of their columns, with the rows that belong to each slide."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table, is_not_known, lines_text

MOST_CONFLICTS_SHOWN = 3


@dataclass(frozen=True)
class MatchedTable:
    """The selected rows of one table, matched to the slides at hand.

    Attributes:
        rows_of: Each slide's rows. In a table of patients, a patient's slides share theirs.
        named_itself: The slides that the table names, and not only their patient.
        absent: The rows of slides or patients that are not at hand, with the id of each.
    """

    table: Table
    rows_of: Mapping[str, Sequence[int]]
    named_itself: Collection[str]
    absent: Mapping[int, str]

    def rows_of_slides(self, slides: Iterable[str]) -> set[int]:
        return {row for slide in slides for row in self.rows_of.get(slide, ())}

    def only(self, slides: Collection[str], other_rows: Collection[int]) -> "MatchedTable":
        """Return the table as if it had only the rows of these slides, and some `other_rows`."""
        kept = sorted(self.rows_of_slides(slides).union(other_rows))
        position = {row: new for new, row in enumerate(kept)}
        return replace(
            self,
            table=self.table.only_rows(kept),
            rows_of={slide: [position[row] for row in rows] for slide, rows in self.rows_of.items() if slide in slides},
            absent={position[row]: name for row, name in self.absent.items() if row in position},
        )


@dataclass(frozen=True)
class Column:
    """One column. Where several tables have it, their rows follow one another."""

    name: str
    parts: tuple[MatchedTable, ...]

    @classmethod
    def of(cls, name: str, tables: Iterable[MatchedTable]) -> "Column":
        """Copy the column out of each table, which may have thousands."""
        parts = []
        for matched in tables:
            rows = [[cell] for cell in matched.table.column(name)]
            parts.append(replace(matched, table=replace(matched.table, names=[name], rows=rows)))
        return cls(name, tuple(parts))

    @cached_property
    def cells(self) -> list[str]:
        return [cell for part in self.parts for (cell,) in part.table.rows]

    @cached_property
    def rows_of(self) -> dict[str, list[int]]:
        """Each slide's rows, as positions in `cells`."""
        rows: dict[str, list[int]] = {}
        start = 0
        for part in self.parts:
            for slide, own in part.rows_of.items():
                rows.setdefault(slide, []).extend(start + row for row in own)
            start += len(part.table.rows)
        return rows

    def numbers(self) -> list[float | None]:
        """Read the cells as numbers. Each table has its own decimal mark."""
        return [number for part in self.parts for number in part.table.numbers(self.name)]

    def with_cells(self, change: Callable[[str], str]) -> "Column":
        """Return the column with every cell changed."""
        parts = []
        for part in self.parts:
            rows = [[change(cell)] for (cell,) in part.table.rows]
            parts.append(replace(part, table=replace(part.table, rows=rows)))
        return replace(self, parts=tuple(parts))

    def slides_in(self, rows: Collection[int]) -> set[str]:
        return {slide for slide, own in self.rows_of.items() if any(row in rows for row in own)}

    def is_about_slide_itself(self, slide: str) -> bool:
        """Tell whether the slide has a value in a row of its own, and not only in its patient's."""
        own = (
            part.table.rows[row][0] for part in self.parts if slide in part.named_itself for row in part.rows_of[slide]
        )
        return not all(map(is_not_known, own))

    def absent_ids(self) -> set[str]:
        """Return the slides and patients that have a value here, but are not at hand."""
        rows = ((part.table.rows[row][0], name) for part in self.parts for row, name in part.absent.items())
        return {name for cell, name in rows if not is_not_known(cell)}

    def by_slide(self, values: Sequence[Any], slides: Iterable[str] | None = None) -> "SlideValues":
        """Give each slide, or each of `slides`, the value of its rows. None is no value, and a conflict is refused."""
        found = {
            slide: [values[row] for row in self.rows_of.get(slide, ())]
            for slide in (self.rows_of if slides is None else slides)
        }
        return SlideValues(
            self, _agreed(self, found, lambda slide: [slide], "slide", "Correct or remove the wrong rows.")
        )

    def place(self, rows: Iterable[int] | None = None) -> str:
        """Name the column, and the lines of these rows, in a message."""
        if rows is None:
            return f"{' and '.join(str(part.table.path) for part in self.parts)}, column '{self.name}'"
        wanted = set(rows)
        places = []
        start = 0
        for part in self.parts:
            lines = [line for row, line in enumerate(part.table.lines, start) if row in wanted]
            if lines:
                places.append(f"{part.table.path}, column '{self.name}', {lines_text(lines)}")
            start += len(part.table.rows)
        return " and ".join(places) or self.place()

    def place_of_slides(self, slides: Iterable[str]) -> str:
        return self.place(row for slide in slides for row in self.rows_of.get(slide, ()))

    def error(self, rows: Sequence[int], problem: str) -> UsageError:
        """Build the error for bad cells, quoting the first."""
        return UsageError(f"{self.place(rows)}: '{self.cells[rows[0]][:80]}' {problem}")


@dataclass(frozen=True)
class SlideValues:
    """What a column says about each slide. A slide with no value is not in `values`."""

    column: Column
    values: dict[str, Any]

    def by_patient(self, slides_of: Mapping[str, Sequence[str]], remedy: str) -> dict[str, Any]:
        """Give each patient the value of their slides, and refuse those whose slides disagree."""
        found = {patient: [self.values.get(slide) for slide in slides] for patient, slides in slides_of.items()}
        return _agreed(self.column, found, slides_of.__getitem__, "patient", remedy)


@dataclass(frozen=True)
class JoinedTables:
    """All label tables of a call. There may be none."""

    tables: tuple[MatchedTable, ...]

    def has(self, name: str) -> bool:
        return any(matched.table.has(name) for matched in self.tables)

    def lists(self, slide: str) -> bool:
        return any(slide in matched.rows_of for matched in self.tables)

    def column(self, name: str, flag: str) -> Column:
        """Return a column. `flag` is the one that named it, for the error if no table has it."""
        if not self.tables:
            raise UsageError(f"{flag}: the column '{name}' must come from a table. Give it with --labels FILE.")
        if not self.has(name):
            files = " and ".join(str(matched.table.path) for matched in self.tables)
            present = list(dict.fromkeys(header for matched in self.tables for header in matched.table.names if header))
            verb = "has" if len(self.tables) == 1 else "have"
            raise UsageError(f"{flag}: {files} {verb} no column '{name}'. Name one of these: {listing(present, 200)}.")
        return Column.of(name, (matched for matched in self.tables if matched.table.has(name)))

    def only_slides(self, slides: Collection[str]) -> "JoinedTables":
        """Forget the other slides, so that nothing about them can be used or refused."""
        tables = []
        for matched in self.tables:
            rows_of = {slide: rows for slide, rows in matched.rows_of.items() if slide in slides}
            tables.append(replace(matched, rows_of=rows_of))
        return JoinedTables(tuple(tables))


def _agreed(
    column: Column,
    found: Mapping[str, Sequence[Any]],
    slides_of: Callable[[str], Sequence[str]],
    what: str,
    remedy: str,
) -> dict[str, Any]:
    distinct = {name: sorted({value for value in values if value is not None}) for name, values in found.items()}
    conflicts = sorted(name for name, values in distinct.items() if len(values) > 1)
    if conflicts:
        shown = []
        for name in conflicts[:MOST_CONFLICTS_SHOWN]:
            values = " and ".join(map(str, distinct[name][:4]))
            shown.append(f"{what} {name} has {values} ({column.place_of_slides(slides_of(name))})")
        rest = f"; and {len(conflicts) - len(shown)} more" if len(conflicts) > len(shown) else ""
        raise UsageError(f"The rows conflict: {'; '.join(shown)}{rest}. {remedy}")
    return {name: values[0] for name, values in distinct.items() if values}
