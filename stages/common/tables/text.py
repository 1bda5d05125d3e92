"""Delimited text. The csv module reads it, since it gives line numbers and takes title rows of any width."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables.cells import trimmed
from wsi_pipeline.stages.common.tables.rows import HEADER_SEARCH_ROWS, Row, filled_rows, find_header

DELIMITERS = ",\t;|"


def text_rows(path: Path, content: bytes, keys: set[str]) -> tuple[list[Row], str]:
    """Return the rows and their delimiter, which is the one that shows the most wanted names."""
    # A StringIO would take four bytes for each letter.
    lines = io.TextIOWrapper(io.BytesIO(_decoded(content).encode()), encoding="utf-8")
    opening = list(islice(filter(str.strip, lines), HEADER_SEARCH_ROWS))
    lines.seek(0)

    def fit(delimiter: str) -> tuple[int, int]:
        """Return how many wanted names, and how many columns, the header has with this delimiter."""
        try:
            rows = [row for line in opening for row in _split(path, [line], delimiter, strict=False) if any(row[1])]
        except UsageError:  # With the wrong delimiter, a wide table's line is one overlong cell.
            return -1, 0
        found, start = find_header(rows, keys)
        return found, len(rows[start][1]) if rows else 0

    delimiter = max(DELIMITERS, key=fit)
    return filled_rows(path, _split(path, lines, delimiter, strict=True)), delimiter


def _decoded(content: bytes) -> str:
    """A byte-order mark decides. Without one, the first encoding that fits does: Excel on Windows writes the second."""
    from bs4 import UnicodeDammit

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""


def _split(path: Path, lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for record in reader:
            yield line, list(map(trimmed, record))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: not a table row ({error}). Check its quotation marks.") from error
