"""A label table as typed records, before any of them is matched to a slide."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wsi_pipeline.stages.cohort import columns
from wsi_pipeline.stages.cohort.selection import select_rows
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import Table, lines_text, read_table
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.task.outcome import Columns


@dataclass(frozen=True, slots=True)
class Record:
    """The values of one row, or of rows that agree, under the names of `Sample`'s fields. Missing ones are absent."""

    lines: tuple[int, ...]
    values: dict[str, Any]


@dataclass(frozen=True)
class LabelTable:
    """A record for each row of a table. `columns` names the column behind each field."""

    table: Table
    outcome: Sequence[str]
    columns: dict[str, str]
    records: list[Record]

    def is_labelled(self, record: Record) -> bool:
        """Tell whether a record has all that the task needs."""
        return all(field in record.values for field in self.outcome)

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


def read_records(task: Task, labels: LabelSettings, fold_column: str | None, warnings: list[str]) -> LabelTable:
    """Read the columns that the settings name, in the rows that --where keeps."""
    named = {
        labels.target: "--target",
        labels.event: "--event",
        labels.censored: "--censored",
        labels.site_column: "--site-column",
        fold_column: "--fold-column",
    }
    table = select_rows(
        read_label_table(labels, {name: flag for name, flag in named.items() if name}), labels, warnings
    )
    fields = task.outcome.read_outcome(table, labels, warnings)
    for field, name in (("site", labels.site_column), ("fold", fold_column)):
        if name:
            fields[field] = name, columns.read_groups(table, name)
    return as_records(table, labels, fields, task.outcome.fields)


def read_label_table(labels: LabelSettings, flags: Mapping[str, str]) -> Table:
    """Read the table, and check that it has its ids and these columns. `flags` says which flag named each."""
    if labels.file is None:
        raise UsageError("There is no label table. Give one with --labels FILE.")
    slide, patient = labels.slide_column or "slide_id", labels.patient_column or "case_id"
    wanted = [slide, patient, *flags, *(labels.time or "").split(",")]
    table = read_table(labels.file, list(dict.fromkeys(name for name in wanted if name)))
    named = {labels.slide_column or "": "--slide-column", labels.patient_column or "": "--patient-column", **flags}
    times = columns.time_columns(table, labels.time) if labels.time else []
    for name, flag in (named | dict.fromkeys(times, "--time")).items():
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
    return table


def as_records(table: Table, labels: LabelSettings, read: Columns, outcome: Sequence[str]) -> LabelTable:
    """Join the columns that were `read` to the ids. A labelled record has all of the `outcome`."""
    slide, patient = labels.slide_column or "slide_id", labels.patient_column or "case_id"
    fields: Columns = {}
    if table.has(slide):
        fields["slide"] = slide, [cell or None for cell in table.column(slide)]
    if table.has(patient):
        fields["patient"] = patient, columns.read_patients(table, patient)
    fields |= read
    records = [
        Record((line,), {field: cells[row] for field, (_, cells) in fields.items() if cells[row] is not None})
        for row, line in enumerate(table.lines)
    ]
    return LabelTable(table, outcome, {field: name for field, (name, _) in fields.items()}, records)
