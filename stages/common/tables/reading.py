"""From a file of any format to a table: its header, and the rows that belong under it."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.extras import needs_extra
from wsi_pipeline.stages.common.tables.cells import header_key
from wsi_pipeline.stages.common.tables.frames import FRAMES, frame_rows
from wsi_pipeline.stages.common.tables.rows import HEADER_SEARCH_ROWS, Row, check_size, find_header
from wsi_pipeline.stages.common.tables.table import Table, lines_text
from wsi_pipeline.stages.common.tables.text import text_rows
from wsi_pipeline.stages.common.tables.unpacking import COMPRESSED, unpack
from wsi_pipeline.stages.common.tables.workbooks import WORKBOOKS, split_sheet, workbook_rows

_EXTENSION = re.compile(
    rf"({'|'.join(map(re.escape, ['.csv', '.tsv', '.tab', '.txt', *WORKBOOKS, *FRAMES]))})"
    rf"({'|'.join(map(re.escape, COMPRESSED))})?$",
    re.IGNORECASE,
)
_REFUSED = {
    **dict.fromkeys([".pkl", ".pickle"], "A pickle is never opened, because it can run code. Save the table as CSV."),
    **dict.fromkeys([".tar", ".tgz"], "Unpack the archive, and give the one table."),
    **dict.fromkeys([".numbers", ".rds", ".rda", ".rdata"], "Export the table as CSV or .xlsx."),
}


def is_table(name: str) -> bool:
    """Tell whether a file's name is that of a table, compressed or not."""
    return _EXTENSION.search(name) is not None


def table_stem(name: str) -> str:
    return _EXTENSION.sub("", name)


def read_table(path: Path, wanted: Sequence[str], bare_list: str | None = None, keep_total: bool = False) -> Table:
    """Read a table of any format. A file of unknown suffix is read as text.

    Args:
        path: The file, or FILE:SHEET for one sheet of a workbook.
        wanted: Names of columns. The header is the row that holds the most of them.
        bare_list: Also take a single column with no such header, and give it this name.
        keep_total: Keep a last row that looks like a total, for a caller that can tell whether it is data.
    """
    keys = {header_key(name) for name in wanted}
    rows, delimiter = _rows(path, keys)
    if not rows:
        raise UsageError(f"{path} is empty. Give a table with a header and at least one row.")
    found, start = find_header(rows, keys)
    if not found and bare_list and not any(any(cells[1:]) for _, cells in rows):
        return Table(path, [bare_list], [cells[:1] for _, cells in rows], [line for line, _ in rows], delimiter)
    if not found:
        widest = max((cells for _, cells in rows[:HEADER_SEARCH_ROWS]), key=lambda cells: sum(map(bool, cells)))
        raise UsageError(
            f"{path} has no column called {' or '.join(repr(name) for name in wanted)}. Its first row is: "
            f"{listing([cell[:60] for cell in widest if cell], 50)}. Name the right columns or, if that row is "
            "data, add a header above it."
        )
    names = rows[start][1]
    body = _body(rows[start + 1 :], names)
    check_size(path, rows=len(body), cells=len(body) * len(names))
    if delimiter:
        _check_widths(path, len(names), body, delimiter)
    for _, cells in body:
        cells[len(names) :] = [""] * (len(names) - len(cells))
    table = Table(path, names, [cells for _, cells in body], [line for line, _ in body], delimiter)
    if table.ends_with_total() and not keep_total:
        return table.only_rows(range(len(body) - 1))
    return table


def _rows(path: Path, keys: set[str]) -> tuple[list[Row], str | None]:
    file, sheet = split_sheet(path)
    try:
        content, suffix = unpack(file)
        if suffix in _REFUSED:
            raise UsageError(f"{path}: {suffix} files cannot be read. {_REFUSED[suffix]}")
        # The libraries' warnings concern styles and extensions, never the cells.
        with warnings.catch_warnings(action="ignore"), needs_extra("tables", f"Reading {path}"):
            if suffix in WORKBOOKS:
                return workbook_rows(path, content, suffix, keys, sheet), None
            if suffix in FRAMES:
                return frame_rows(path, content, suffix), None
        return text_rows(path, content, keys)
    except (UsageError, ImportError):
        raise
    except Exception as error:  # Each format's library has errors of its own for a damaged file.
        if isinstance(error, OSError) and error.strerror:
            raise UsageError(f"Cannot read the table {path}: {error.strerror}. Check the path.") from error
        raise UsageError(
            f"{path} is not a readable table of the format that its name says ({error}). Save it again, or as CSV."
        ) from error


def _body(rows: list[Row], names: list[str]) -> list[Row]:
    """Leave out repeats of the header, TCGA's further header rows and a pasted Markdown fence."""
    for position, (_, cells) in enumerate(rows[:2]):
        if cells[0].startswith("CDE_ID:"):
            rows = rows[position + 1 :]
    return [(line, cells) for line, cells in rows if cells not in (names, ["```"])]


def _check_widths(path: Path, width: int, body: list[Row], delimiter: str) -> None:
    """Refuse rows whose cells may have slid under the wrong names."""
    # A surplus cell that is empty still shows a slide, unless every row ends that way.
    usual = max(width, min((len(cells) for _, cells in body if sum(map(bool, cells)) > 1), default=0))
    if wide := [line for line, cells in body if any(cells[width:]) or len(cells) > usual]:
        raise UsageError(
            f"{path}, {lines_text(wide)}: more cells than the header's {width}. "
            f"Put quotes around values that contain {delimiter!r}, and give every column a name."
        )
