"""Tables as people save them (CSV, TSV, xlsx), and CSV that is safe to open in a spreadsheet."""

import csv
import io
import math
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from wsi_pipeline.stages.errors import UsageError, listing

MOST_MEGABYTES = 100
HEADER_SEARCH_ROWS = 100
DELIMITERS = ",\t;|"

# What databases, R, pandas and spreadsheets write for "no value".
_MISSING = re.compile(
    r"|n/?a|n\.a\.|nan|null|<na>|#n/a|#(value|ref|num|null|div/0)!|#name\?|\\n|'?-{1,3}|[–—.?]|not (reported|available)"
    r"|\[(not [a-z ]+|unknown|discrepancy|pending)\]",
    re.IGNORECASE,
)
# These cannot be a number or an event, but each may be somebody's class.
MAYBE_MISSING = frozenset({"none", "unknown", "missing", "nd", "not applicable"})

_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_FORMULA = re.compile(r"'*[=+\-@\t\r]")

Row = tuple[int, list[str]]


def is_missing(cell: str) -> bool:
    """Tell whether a cell is one of the usual spellings of "no value"."""
    return _MISSING.fullmatch(cell) is not None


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
        filled = {row: cell for row, cell in enumerate(cells) if not is_missing(cell)}
        filled = {row: cell for row, cell in filled.items() if cell.casefold() not in MAYBE_MISSING}
        point = {row: _number(cell, ".") for row, cell in filled.items()}
        comma = {row: _number(cell, ",") for row, cell in filled.items()}

        if unreadable := [row for row in filled if point[row] is None and comma[row] is None]:
            raise self.error(name, unreadable, "is not a number. Write a plain number, or leave the cell empty.")
        needs_comma = [row for row in filled if point[row] is None]
        needs_point = [row for row in filled if comma[row] is None]
        if needs_comma and needs_point:
            fewer = min(needs_comma, needs_point, key=len)
            raise self.error(name, fewer, "has another decimal mark than the rest. Use one mark throughout.")

        use_comma = bool(needs_comma)
        if not needs_comma and not needs_point and (doubtful := [row for row in filled if point[row] != comma[row]]):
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

    def _positions(self, name: str) -> list[int]:
        exact = [position for position, header in enumerate(self.names) if header == name]
        return exact or [position for position, header in enumerate(self.names) if _key(header) == _key(name)]


def read_table(path: Path, wanted: Sequence[str]) -> Table:
    """Read a CSV, TSV or xlsx file. The header is the first row that holds the most of the wanted names."""
    keys = {_key(name) for name in wanted}
    try:
        _check_size(path, path.stat().st_size)
        if path.suffix.lower() in {".xls", ".ods", ".numbers"}:
            raise UsageError(f"{path}: {path.suffix} files cannot be read. Save the table as .xlsx or CSV.")
        if path.suffix.lower() in {".xlsx", ".xlsm"}:
            rows, delimiter = _workbook_rows(path, keys), None
        else:
            rows, delimiter = _text_rows(path, keys)
    except OSError as error:
        raise UsageError(f"Cannot read the table {path}: {error.strerror or error}. Check the path.") from error

    if not rows:
        raise UsageError(f"{path} is empty. Give a table with a header and at least one row.")
    found, start = _find_header(rows, keys)
    if not found:
        widest = max((cells for _, cells in rows[:HEADER_SEARCH_ROWS]), key=lambda cells: sum(map(bool, cells)))
        raise UsageError(
            f"{path} has no column called {' or '.join(repr(name) for name in wanted)}. Its header seems to be: "
            f"{listing([cell[:60] for cell in widest if cell], 50)}. Name the right columns, or add a header."
        )
    names = rows[start][1]
    body = [(line, cells) for line, cells in rows[start + 1 :] if cells != names]
    if body and next(filter(None, body[-1][1])).casefold().rstrip(":") in {"total", "totals", "grand total", "sum"}:
        body.pop()
    if delimiter:
        _check_widths(path, len(names), body, delimiter)
    padded = [(cells + [""] * len(names))[: len(names)] for _, cells in body]
    return Table(path, names, padded, [line for line, _ in body], delimiter)


def write_csv(rows: Sequence[Mapping[str, str | int | float | None]]) -> str:
    """Return rows as CSV text. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    records: list[Sequence[Any]] = [names, *([row.get(name) for name in names] for row in rows)] if rows else []
    return "".join(_csv_line(record) for record in records)


def plain_text(cell: str) -> str:
    """Undo the apostrophe that `write_csv` adds."""
    return cell[1:] if cell.startswith("'") and _needs_guard(cell[1:]) else cell


def _needs_guard(text: str) -> bool:
    # Text that already looks guarded is guarded again, so that plain_text is an exact inverse.
    return bool(_FORMULA.match(text)) and not _PLAIN_NUMBER.fullmatch(text)


def _csv_line(cells: Sequence[str | int | float | None]) -> str:
    line = io.StringIO()
    # The writer quotes a carriage return only when that is part of its line ending, as by default.
    csv.writer(line).writerow(f"'{cell}" if isinstance(cell, str) and _needs_guard(cell) else cell for cell in cells)
    return line.getvalue().removesuffix("\r\n") + "\n"


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold()).lstrip("#") or name


def _number(cell: str, decimal: str) -> float | None:
    text = cell.replace("−", "-")
    thousands = r"[\s'’,]" if decimal == "." else r"[\s'’.]"
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({thousands}\d{{3}})+([{decimal}]\d*)?", text):
        text = re.sub(thousands, "", text)
    if decimal == ",":
        text = text.translate(str.maketrans(",.", ".,"))
    return float(text) if _PLAIN_NUMBER.fullmatch(text) and math.isfinite(float(text)) else None


def _check_size(path: Path, size: int) -> None:
    if size > MOST_MEGABYTES * 1e6:
        raise UsageError(
            f"{path} holds {size / 1e6:.0f} MB, and a table may hold {MOST_MEGABYTES} MB. "
            "Check that it is the right file, and keep only the columns in use."
        )


def _check_widths(path: Path, width: int, body: list[Row], delimiter: str) -> None:
    """Refuse rows whose cells may have slid under the wrong names."""
    # A surplus cell that is empty still shows a slide, unless every row ends that way.
    usual = max(width, min((len(cells) for _, cells in body if sum(map(bool, cells)) > 1), default=0))
    if wide := [line for line, cells in body if any(cells[width:]) or len(cells) > usual]:
        raise UsageError(
            f"{path}, {lines_text(wide)}: more cells than the header's {width}. "
            f"Put quotes around values that contain {delimiter!r}, and give every column a name."
        )


def _find_header(rows: list[Row], keys: set[str]) -> tuple[int, int]:
    """Return how many wanted names the header holds, and its position."""
    counts = [len(keys.intersection(map(_key, cells))) for _, cells in rows[:HEADER_SEARCH_ROWS]] or [0]
    return max(counts), counts.index(max(counts))


def _trim(cell: str) -> str:
    return cell.strip().strip("\ufeff\u200b").strip()


def _text_rows(path: Path, keys: set[str]) -> tuple[list[Row], str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text. Save the table as 'CSV UTF-8' or .xlsx.") from error
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text. Save the table as 'CSV UTF-8' or .xlsx.")
    lines = text.split("\n")
    opening = list(islice((line for line in lines if line.strip()), HEADER_SEARCH_ROWS))

    def fit(delimiter: str) -> tuple[int, int]:
        rows = [row for line in opening for row in _split(path, [line], delimiter, strict=False)]
        found, start = _find_header(rows, keys)
        return found, len(rows[start][1]) if rows else 0

    delimiter = max(DELIMITERS, key=fit)
    return list(_split(path, lines, delimiter, strict=True)), delimiter


def _split(path: Path, lines: list[str], delimiter: str, strict: bool) -> Iterator[Row]:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for record in reader:
            if any(cells := [_trim(cell) for cell in record]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: not a table row ({error}). Check its quotation marks.") from error


def _workbook_rows(path: Path, keys: set[str]) -> list[Row]:
    import openpyxl

    sheets: dict[str, list[Row]] = {}
    with path.open("rb") as file:
        try:
            _check_size(path, sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some writers state a smaller range than they fill
                    rows = enumerate(([_cell_text(cell) for cell in row] for row in sheet.iter_rows()), start=1)
                    sheets[sheet.title] = [(line, cells) for line, cells in rows if any(cells)]
        except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError) as error:
            raise UsageError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx or CSV.") from error

    found = {title: _find_header(rows, keys)[0] for title, rows in sheets.items() if rows}
    best = [title for title in found if found[title] == max(found.values())]
    if best and found[best[0]] and any(sheets[title] != sheets[best[0]] for title in best):
        raise UsageError(f"{path}: the sheets {listing(best)} all have the columns. Save the right one by itself.")
    return sheets[best[0]] if best else []


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int and re.fullmatch("0+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))  # the number 7, shown as 007
    return _trim(str(value))
