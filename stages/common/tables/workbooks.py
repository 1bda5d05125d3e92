"""Excel and OpenDocument workbooks: the one visible sheet that has the wanted columns."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables.cells import as_text
from wsi_pipeline.stages.common.tables.rows import Row, check_size, filled_rows, find_header

Sheets = Iterator[tuple[str, Iterable[list[str]]]]


def workbook_rows(path: Path, content: bytes, suffix: str, keys: set[str]) -> list[Row]:
    file = io.BytesIO(content)
    if content.startswith(b"PK"):
        check_size(path, size=sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
        file.seek(0)
    sheets = {title: filled_rows(path, enumerate(rows, start=1)) for title, rows in WORKBOOKS[suffix](file)}
    found = {title: find_header(rows, keys)[0] for title, rows in sheets.items() if rows}
    best = [title for title in found if found[title] == max(found.values())]
    if best and found[best[0]] and any(sheets[title] != sheets[best[0]] for title in best):
        raise UsageError(f"{path}: the sheets {listing(best)} all have the columns. Save the right one by itself.")
    return sheets[best[0]] if best else []


def _excel_sheets(file: io.BytesIO) -> Sheets:
    """Only openpyxl tells how a number is shown, which is where the zeros of 007 are."""
    import openpyxl

    for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # some writers state a smaller range than they fill
            yield sheet.title, (list(map(_as_shown, row)) for row in sheet.iter_rows())


def _as_shown(cell: Any) -> str:
    text = as_text(cell.value)
    if text.isdigit() and cell.data_type == "n" and re.fullmatch("0+", cell.number_format or ""):
        return text.zfill(len(cell.number_format))
    return text


def _other_sheets(file: io.BytesIO) -> Sheets:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    book = CalamineWorkbook.from_filelike(file)
    for sheet in book.sheets_metadata:
        if sheet.visible == SheetVisibleEnum.Visible:
            rows = book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
            yield sheet.name, (list(map(as_text, row)) for row in rows)


WORKBOOKS = {
    ".xlsx": _excel_sheets,
    ".xlsm": _excel_sheets,
    ".xls": _other_sheets,
    ".xlsb": _other_sheets,
    ".ods": _other_sheets,
}
