"""A label table as typed records, before any of them is matched to a slide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wsi_pipeline.stages.cohort import columns
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.cohort.task import CohortTask, Columns
from wsi_pipeline.stages.errors import UsageError
from wsi_pipeline.stages.tables import Table, lines_text, read_table


@dataclass(frozen=True)
class Record:
    """The values of one row, or of rows that agree, under the names of `Sample`'s fields. Missing ones are absent."""

    lines: tuple[int, ...]
    values: dict[str, Any]


@dataclass(frozen=True)
class LabelTable:
    """A record for each row of a table. `columns` names the column behind each field."""

    table: Table
    task: CohortTask
    columns: dict[str, str]
    records: list[Record]

    def is_labelled(self, record: Record) -> bool:
        """Tell whether a record has all that the task needs."""
        return all(field in record.values for field in self.task.fields)

    def merge(
        self, groups: dict[str, list[Record]], fields: Sequence[str], what: str, remedy: str
    ) -> dict[str, Record]:
        """Make one record of each group, refusing groups that disagree on any of the fields."""
        merged, conflicts = {}, []
        for name, records in sorted(groups.items()):
            lines = tuple(sorted({line for record in records for line in record.lines}))
            values = {}
            for field in fields:
                distinct = sorted({record.values[field] for record in records if field in record.values})
                if len(distinct) > 1:
                    shown = " and ".join(map(str, distinct[:4]))
                    conflicts.append(
                        f"{what} {name} has {shown} in column '{self.columns[field]}' ({lines_text(lines)})"
                    )
                elif distinct:
                    values[field] = distinct[0]
            merged[name] = Record(lines, values)
        if conflicts:
            rest = f"; and {len(conflicts) - 5} more" if len(conflicts) > 5 else ""
            raise UsageError(f"{self.table.path} has rows that conflict: {'; '.join(conflicts[:5])}{rest}. {remedy}")
        return merged


def read_records(task: CohortTask, labels: LabelSettings, fold_column: str | None, warnings: list[str]) -> LabelTable:
    """Read the columns that the settings name."""
    if labels.file is None:
        raise UsageError("There is no label table. Give one with --labels FILE.")
    slide, patient = labels.slide_column or "slide_id", labels.patient_column or "case_id"
    named = {
        "--slide-column": labels.slide_column,
        "--patient-column": labels.patient_column,
        "--target": labels.target,
        "--event": labels.event,
        "--censored": labels.censored,
        "--site-column": labels.site_column,
        "--fold-column": fold_column,
    }
    wanted = [slide, patient, *named.values(), *(labels.time or "").split(",")]
    table = read_table(labels.file, list(dict.fromkeys(name for name in wanted if name)))
    times = [("--time", name) for name in columns.time_columns(table, labels.time)] if labels.time else []
    for flag, name in [*named.items(), *times]:
        if name:
            try:
                table.column(name)
            except UsageError as error:
                raise UsageError(f"{flag}: {error}") from error
    if not table.has(slide) and not table.has(patient):
        raise UsageError(
            f"{table.path} has neither a 'slide_id' nor a 'case_id' column. Name the slides' column with "
            f"--slide-column, or the patients' with --patient-column. Its columns: {', '.join(table.names)}."
        )
    if not table.rows:
        raise UsageError(f"{table.path} has a header but no rows. Add a row for each slide or patient.")

    fields: Columns = {}
    if table.has(slide):
        fields["slide"] = slide, [cell or None for cell in table.column(slide)]
    if table.has(patient):
        fields["patient"] = patient, columns.read_patients(table, patient)
    fields |= task.read_outcome(table, labels, warnings)
    for field, name in (("site", labels.site_column), ("fold", fold_column)):
        if name:
            fields[field] = name, columns.read_groups(table, name)

    records = [
        Record((line,), {field: cells[row] for field, (_, cells) in fields.items() if cells[row] is not None})
        for row, line in enumerate(table.lines)
    ]
    return LabelTable(table, task, {field: name for field, (name, _) in fields.items()}, records)
