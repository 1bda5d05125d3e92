"""What `runs` prints."""

from typing import Any

from wsi_pipeline.models.differences import Difference, describe_differences
from wsi_pipeline.models.run_list import PROVENANCE_COLUMNS
from wsi_pipeline.runner.console import printable, table


def runs_text(rows: list[dict[str, Any]]) -> str:
    if not rows:
        return "There are no runs yet."
    columns = [column for column in rows[0] if column not in PROVENANCE_COLUMNS]
    return table(columns, [[_cell(column, row[column]) for column in columns] for row in rows])


def differences_text(rows: list[dict[str, Any]]) -> str:
    lines = describe_differences([Difference(**row) for row in rows])
    kinds = ("Settings", "Slides", "Labels", "Folds")
    return "\n".join(printable(f"{kind}: {lines.get(kind, 'no difference')}") for kind in kinds)


def _cell(column: str, value: Any) -> str:
    if value is None:
        return ""
    if column == "date":
        return value[:16].replace("T", " ")
    if column.endswith("_score"):
        return f"{value:.3f}"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
