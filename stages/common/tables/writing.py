"""CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from wsi_pipeline.stages.common.tables.cells import PLAIN_NUMBER

_FORMULA = re.compile(r"'*[=+\-@\t\r]")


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
    return bool(_FORMULA.match(text)) and not PLAIN_NUMBER.fullmatch(text)


def _csv_line(cells: Sequence[str | int | float | None]) -> str:
    line = io.StringIO()
    # The writer quotes a carriage return only when that is part of its line ending, as by default.
    csv.writer(line).writerow(f"'{cell}" if isinstance(cell, str) and _needs_guard(cell) else cell for cell in cells)
    return line.getvalue().removesuffix("\r\n") + "\n"
