"""A table that has been read, and its columns as text or numbers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables.cells import as_number, header_key, is_not_known, short_key


def lines_text(lines: Sequence[int]) -> str:
    """Name line numbers in a message."""
    distinct = sorted(set(lines))
    return ("line " if len(distinct) == 1 else "lines ") + listing([str(line) for line in distinct])


@dataclass(frozen=True)
class Table:
    """Text cells under a header. `lines` holds each row's line in the file, from 1."""

    path: Path
    names: list[str]
    rows: list[list[str]]
    lines: list[int]
    delimiter: str | None = None

    def has(self, name: str) -> bool:
        """Tell whether there is such a column, whatever its letter case and word separators."""
        return bool(self._positions(name))

    def column(self, name: str) -> list[str]:
        """Return a column's cells, without surrounding spaces."""
        positions = self._positions(name)
        if not positions:
            present = listing([header for header in self.names if header], 200)
            raise UsageError(f"{self.path} has no column '{name}'. Name one of its columns: {present}.")
        first, *others = ([row[position] for row in self.rows] for position in positions)
        if any(other != first for other in others):
            raise UsageError(f"{self.path} has {len(positions)} different columns called '{name}'. Keep one of them.")
        return first

    def numbers(self, name: str) -> list[float | None]:
        """Return a column as numbers, None where missing. The whole column decides on its decimal mark."""
        cells = self.column(name)
        filled = {row: cell for row, cell in enumerate(cells) if not is_not_known(cell) and cell.casefold() != "none"}
        point = {row: as_number(cell, ".") for row, cell in filled.items()}
        comma = {row: as_number(cell, ",") for row, cell in filled.items()}

        unreadable = [row for row in filled if point[row] is None and comma[row] is None]
        if unreadable:
            raise self.error(name, unreadable, "is not a number. Write a plain number, or leave the cell empty.")
        needs_comma = [row for row in filled if point[row] is None]
        needs_point = [row for row in filled if comma[row] is None]
        if needs_comma and needs_point:
            fewer = min(needs_comma, needs_point, key=len)
            raise self.error(name, fewer, "has another decimal mark than the rest. Use one mark throughout.")

        use_comma = bool(needs_comma)
        doubtful = [row for row in filled if point[row] != comma[row]]
        if doubtful and not needs_comma and not needs_point:
            marks = {mark for row in doubtful for mark in ".," if mark in filled[row]}
            # Among semicolons either mark is usual, but a mark in every cell is a fixed count of decimals.
            settled = (len(doubtful) == len(filled) and len(marks) == 1) if self.delimiter == ";" else marks == {"."}
            if not settled:
                raise self.error(
                    name,
                    doubtful,
                    "may hold a decimal mark or a thousands separator. "
                    "Remove thousands separators, or write decimals with a fourth digit.",
                )
            use_comma = marks == {","}
        values = comma if use_comma else point
        return [values.get(row) for row in range(len(cells))]

    def error(self, name: str, rows: Sequence[int], problem: str) -> UsageError:
        """Build the error for bad cells of one column, quoting the first."""
        where = lines_text([self.lines[row] for row in rows])
        return UsageError(f"{self.path}, column '{name}', {where}: '{self.column(name)[rows[0]][:80]}' {problem}")

    def only_rows(self, rows: Sequence[int]) -> "Table":
        """Return the table with just these rows."""
        return replace(self, rows=[self.rows[row] for row in rows], lines=[self.lines[row] for row in rows])

    def ends_with_total(self) -> bool:
        """Tell whether the last row looks like a spreadsheet's total: such a word, and then only numbers."""
        filled = [cell for cell in self.rows[-1] if cell] if self.rows else []
        return bool(filled) and is_total(filled[0]) and not any(cell[0].isalpha() for cell in filled[1:])

    def _positions(self, name: str) -> list[int]:
        positions = self._positions_by_key.get(header_key(name), [])
        return [position for position in positions if self.names[position] == name] or positions

    @cached_property
    def _positions_by_key(self) -> dict[str, list[int]]:
        by_key = defaultdict(list)
        by_short_key = defaultdict(list)
        for position, name in enumerate(self.names):
            by_key[header_key(name)].append(position)
            by_short_key[short_key(header_key(name))].append(position)
        return by_short_key | by_key


def is_total(cell: str) -> bool:
    return cell.casefold().rstrip(":") in {"total", "totals", "grand total", "sum"}
