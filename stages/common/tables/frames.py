"""Formats with typed columns, read as a DataFrame. Each is measured before it is expanded."""

import io
import json
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wsi_pipeline.stages.common.tables.cells import as_text
from wsi_pipeline.stages.common.tables.rows import MOST_CELLS, MOST_ROWS, Row, check_size, filled_rows

if TYPE_CHECKING:
    from pandas import DataFrame, Series


def frame_rows(path: Path, content: bytes, suffix: str) -> list[Row]:
    """Number the rows as a spreadsheet would, with the names on line 1."""
    frame = FRAMES[suffix](path, content)
    check_size(path, rows=len(frame), cells=frame.size)
    if any(frame.index.names) or frame.index.dtype.kind != "i":  # The ids are often the index.
        frame = frame.reset_index(allow_duplicates=True)
    body = map(list, zip(*(_texts(column) for _, column in frame.items()), strict=True))
    return filled_rows(path, enumerate(chain([list(map(as_text, frame.columns))], body), start=1))


def _texts(column: "Series") -> list[str]:
    # By way of its text, a float32 0.1 does not become 0.10000000149.
    values = column.astype(str).astype(float) if column.dtype == "float32" else column
    return ["" if missing else as_text(value) for value, missing in zip(values, column.isna(), strict=True)]


def _arrow(kind: str, path: Path, content: bytes) -> "DataFrame":
    import pyarrow
    from pyarrow import dataset

    source = getattr(dataset, kind)().make_fragment(pyarrow.py_buffer(content))
    rows = source.count_rows()
    schema = source.physical_schema
    check_size(path, rows=rows, cells=rows * len(schema))
    batches = []
    size = 0
    for batch in source.to_batches(batch_size=1024, batch_readahead=1, use_threads=False):
        size += batch.nbytes
        check_size(path, size=size)
        batches.append(batch)
    return pyarrow.Table.from_batches(batches, schema).to_pandas(integer_object_nulls=True)


def _statistics_package(reader: str, path: Path, content: bytes) -> "DataFrame":
    """pandas' own SAS reader turns 0 into 5.4e-79. Coded values are read as their labels, as the package shows them."""
    import pyreadstat

    read = getattr(pyreadstat, reader)
    columns = read(io.BytesIO(content), metadataonly=True)[1].number_columns
    frame, about = read(io.BytesIO(content), row_limit=min(MOST_ROWS, MOST_CELLS // max(columns, 1)) + 1)
    for name, kind in about.readstat_variable_types.items():
        if kind == "float":
            frame[name] = frame[name].astype("float32")
    return pyreadstat.set_value_labels(frame, about, formats_as_category=False)


def _json(parse: Callable[..., Any], path: Path, content: bytes) -> "DataFrame":
    """Take a list of rows, with nested fields as `outer.inner`, or an object of columns. Numbers stay as written."""
    import pandas

    data = parse(content, parse_int=str, parse_float=str)
    parts = list(data.values()) if isinstance(data, dict) else data
    if not isinstance(parts, list) or not all(
        isinstance(part, dict if parts is data else dict | list) for part in parts
    ):
        raise ValueError("it is neither a list of rows nor an object of columns")
    keys = {key for part in parts if isinstance(part, dict) for key in part}
    check_size(path, rows=len(parts), cells=len(parts) * len(keys))
    return pandas.json_normalize(data) if parts is data else pandas.DataFrame(data)


def _json_lines(content: bytes, **options: Any) -> list[Any]:
    return [json.loads(line, **options) for line in content.splitlines() if line.strip()]


FRAMES: dict[str, Callable[[Path, bytes], "DataFrame"]] = {
    **dict.fromkeys([".parquet", ".pq"], partial(_arrow, "ParquetFileFormat")),
    **dict.fromkeys([".feather", ".arrow"], partial(_arrow, "IpcFileFormat")),
    ".dta": partial(_statistics_package, "read_dta"),
    ".sav": partial(_statistics_package, "read_sav"),
    ".sas7bdat": partial(_statistics_package, "read_sas7bdat"),
    ".xpt": partial(_statistics_package, "read_xport"),
    ".json": partial(_json, json.loads),
    **dict.fromkeys([".jsonl", ".ndjson"], partial(_json, _json_lines)),
}
