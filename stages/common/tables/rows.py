"""What every format's reader gives: numbered rows of text, within limits that bound their memory."""

from collections.abc import Iterable
from pathlib import Path

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables.cells import header_key, short_key

MOST_MEGABYTES = 100
MOST_ROWS = 1_000_000
MOST_CELLS = 50_000_000
HEADER_SEARCH_ROWS = 100

Row = tuple[int, list[str]]
"""A line number, from 1, and its cells."""


def check_size(path: Path, *, size: int = 0, rows: int = 0, cells: int = 0) -> None:
    """Refuse a table that is past a limit. `size` is in bytes, once unpacked."""
    for amount, most, limit in (
        (size, MOST_MEGABYTES * 10**6, f"{MOST_MEGABYTES} MB once unpacked"),
        (rows, MOST_ROWS, f"{MOST_ROWS:,} rows"),
        (cells, MOST_CELLS, f"{MOST_CELLS:,} cells"),
    ):
        if amount > most:
            raise UsageError(
                f"{path} is too large: a table may hold {limit}. "
                "Check that it is the right file, and keep only the rows and columns in use."
            )


def filled_rows(path: Path, rows: Iterable[Row]) -> list[Row]:
    """Collect the rows that are not empty, and stop reading as soon as there are too many."""
    filled: list[Row] = []
    cells = 0
    for row in rows:
        cells += len(row[1])
        if any(row[1]):
            filled.append(row)
        if len(filled) > MOST_ROWS or cells > MOST_CELLS:
            check_size(path, rows=len(filled) - HEADER_SEARCH_ROWS, cells=cells)
    return filled


def find_header(rows: list[Row], keys: set[str]) -> tuple[int, int]:
    """Return how many wanted names the header holds, and its position: the first row that holds the most."""
    held = [_wanted_names(cells, keys) for _, cells in rows[:HEADER_SEARCH_ROWS]]
    most = max(held, key=len, default=set())
    holders = [position for position, names in enumerate(held) if names == most]
    # cBioPortal repeats the names in comments above its header.
    return len(most), min(holders, key=lambda position: rows[position][1][0].startswith("#"), default=0)


def _wanted_names(cells: list[str], keys: set[str]) -> set[str]:
    return {key for own in map(header_key, set(cells)) for key in (own, short_key(own)) if key in keys}
