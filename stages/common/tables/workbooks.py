"""Excel and OpenDocument workbooks: the sheet that is named, or the visible one that has the wanted columns."""

import io
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables.cells import as_text
from wsi_pipeline.stages.common.tables.rows import Row, check_size, filled_rows, find_header


class Sheet(NamedTuple):
    title: str
    visible: bool
    read: Callable[[], Iterable[list[str]]]


def split_sheet(path: Path) -> tuple[Path, str | None]:
    """Take FILE.xlsx:SHEET apart. Any other path names no sheet."""
    name, colon, sheet = path.name.rpartition(":")
    if colon and Path(name).suffix.lower() in WORKBOOKS and not path.exists():
        return path.with_name(name), sheet
    return path, None


def workbook_rows(path: Path, content: bytes, suffix: str, keys: set[str], title: str | None) -> list[Row]:
    """Return the rows of the sheet with this `title`, or else of the visible one whose header has the most `keys`."""
    file = io.BytesIO(content)
    if zipfile.is_zipfile(file):
        check_size(path, size=sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
    file.seek(0)
    sheets = list(WORKBOOKS[suffix](file))
    if title is not None:
        for sheet in sheets:
            if sheet.title.strip().casefold() == title.strip().casefold():
                return _filled(path, sheet)
        raise UsageError(f"{path}: there is no such sheet. Choose among {listing([s.title for s in sheets], 30)}.")

    rows_of = {sheet.title: _filled(path, sheet) for sheet in sheets if sheet.visible}
    found = {title: find_header(rows, keys)[0] for title, rows in rows_of.items() if rows}
    best = [title for title in found if found[title] == max(found.values())]
    if best and found[best[0]] and any(rows_of[title] != rows_of[best[0]] for title in best):
        raise UsageError(f"{path}: the sheets {listing(best)} all have the columns. Name one, as in {path}:{best[0]}.")
    return rows_of[best[0]] if best else []


def _filled(path: Path, sheet: Sheet) -> list[Row]:
    return filled_rows(path, enumerate(sheet.read(), start=1))


def _excel_sheets(file: io.BytesIO) -> Iterator[Sheet]:
    """Only openpyxl tells how a number is shown, which is where the zeros of 007 are."""
    import openpyxl

    def read(sheet: Any) -> Iterable[list[str]]:
        sheet.reset_dimensions()  # Some writers state a smaller range than they fill.
        return (list(map(_as_shown, row)) for row in sheet.iter_rows())

    for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
        yield Sheet(sheet.title, sheet.sheet_state == "visible", partial(read, sheet))


def _as_shown(cell: Any) -> str:
    text = as_text(cell.value)
    if text.isdigit() and cell.data_type == "n" and re.fullmatch("0+", cell.number_format or ""):
        return text.zfill(len(cell.number_format))
    return text


def _other_sheets(file: io.BytesIO) -> Iterator[Sheet]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    book = CalamineWorkbook.from_filelike(file)

    def read(title: str) -> Iterable[list[str]]:
        rows = book.get_sheet_by_name(title).to_python(skip_empty_area=False)
        return (list(map(as_text, row)) for row in rows)

    for sheet in book.sheets_metadata:
        yield Sheet(sheet.name, sheet.visible == SheetVisibleEnum.Visible, partial(read, sheet.name))


WORKBOOKS = {
    ".xlsx": _excel_sheets,
    ".xlsm": _excel_sheets,
    ".xls": _other_sheets,
    ".xlsb": _other_sheets,
    ".ods": _other_sheets,
}
