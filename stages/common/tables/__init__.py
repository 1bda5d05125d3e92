"""Tables as people and repositories keep them, read as text cells; and CSV that is safe to open in a spreadsheet."""

from wsi_pipeline.stages.common.tables.cells import is_missing, is_not_known
from wsi_pipeline.stages.common.tables.reading import is_table, read_table, table_stem
from wsi_pipeline.stages.common.tables.table import Table, lines_text
from wsi_pipeline.stages.common.tables.writing import plain_text, write_csv

__all__ = [
    "Table",
    "is_missing",
    "is_not_known",
    "is_table",
    "lines_text",
    "plain_text",
    "read_table",
    "table_stem",
    "write_csv",
]
