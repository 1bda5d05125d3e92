"""Opening a label table, and finding the columns that name its slides and its patients."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from wsi_pipeline.stages.cohort.identifiers import bare_name, folded, match_slides, owners_by_prefix, whole_number
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.cohort.spelling import one_spelling
from wsi_pipeline.stages.cohort.tcga import tcga_site
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table, is_not_known, read_table
from wsi_pipeline.stages.common.tables.cells import header_key, short_key
from wsi_pipeline.stages.common.tables.table import is_total

SITE = "site"
USUAL_ID_COLUMNS = ("slide_id", "case_id", "patient_id", "patient")
_ID_WORD = r"(id|identifier|no|nr|num|number|code|barcode|uuid|key|ref|name|#)"
_PERSON = r"(patient(en)?|subject|participant|case|donor|person|individual|proband|animal)"
# These are matched against a column's name without letter case or separators.
_PATIENT_COLUMN = re.compile(
    rf"(anon\w*|pseudo\w*|study|bcr|other|unique|hashed|deid\w*)?{_PERSON}(submitter|study|anon|unique)?{_ID_WORD}?"
    rf"|(pat|pt|subj){_ID_WORD}|{_ID_WORD}{_PERSON}|pid|mrn|u?subjid|submitterid"
    r"|(medicalrecord|hospital|nhs)(no|nr|number)"
)
_SLIDE_COLUMN = re.compile(r"(slide|wsi|image|file|svs)(id|name|file|filename|path)?")


@dataclass(frozen=True)
class LabelTable:
    """A label table with its ids. A table of patients has no `slide_column`.

    Attributes:
        patient_columns: The columns that may name the patients, the likeliest first.
        patients_named: Whether the user named that column. There is then only one.
        selected: The rows that `--where` keeps.
    """

    table: Table
    slide_column: str | None
    patient_columns: tuple[str, ...]
    patients_named: bool
    selected: tuple[int, ...]

    def place(self, column: str) -> str:
        """Name a column in a message."""
        return f"{self.table.path}, column '{column}'"


def open_label_table(path: Path, labels: LabelSettings, wanted: Sequence[str], slides: Collection[str]) -> LabelTable:
    """Read a table, and find its columns of ids.

    Args:
        wanted: The other columns that the call uses. They help to find the header, and are taken for no ids.
        slides: The ids of the slides at hand.
    """
    id_columns = [*labels.slide_column, *labels.patient_column, *USUAL_ID_COLUMNS]
    table = read_table(path, list(dict.fromkeys([*wanted, *id_columns])), keep_total=True)
    slide_column = _slide_column(table, labels, slides)
    named = [name for name in labels.patient_column if table.has(name)]
    patient_columns = named[:1] or _evident_patient_columns(table, labels, wanted)
    key_column = slide_column or next(iter(patient_columns), None)

    _refuse_missing_header(table, key_column, slides)
    if key_column is None:
        raise UsageError(
            f"{path} has neither a 'slide_id' nor a 'case_id' column. Name the slides' column with "
            f"--slide-column, or the patients' with --patient-column. Its columns: {listing(table.names, 50)}."
        )
    if table.ends_with_total() and _names_nobody(table.column(key_column)[-1], slides):
        table = table.only_rows(range(len(table.rows) - 1))
    if not table.rows:
        raise UsageError(f"{path} has a header but no rows. Add a row for each slide or patient.")

    found = LabelTable(table, slide_column, tuple(patient_columns), bool(named), tuple(range(len(table.rows))))
    return _without_repeats_of_slides(found, labels, wanted)


def with_tcga_sites(tables: Sequence[LabelTable]) -> list[LabelTable]:
    """Add the column `site` to the tables whose ids are TCGA barcodes, unless some table has one of its own."""
    if any(found.table.has(SITE) for found in tables):
        return list(tables)
    completed = []
    for found in tables:
        table = found.table
        ids = [table.column(name) for name in (found.slide_column, *found.patient_columns) if name]
        sites = [tcga_site(names) or "" for names in zip(*ids, strict=True)]
        if any(sites):
            rows = [[site, *row] for site, row in zip(sites, table.rows, strict=True)]
            table = replace(table, names=[SITE, *table.names], rows=rows)
        completed.append(replace(found, table=table))
    return completed


def names_ids(column: str) -> bool:
    """Tell whether a column's name says that it holds slides or patients."""
    key = short_key(header_key(column))
    return bool(_SLIDE_COLUMN.fullmatch(key) or _PATIENT_COLUMN.fullmatch(key))


def read_patient_ids(table: Table, column: str) -> list[str | None]:
    """Read a column of patients. Letter case and a closing `.0` make no other patient, and `NA` is nobody."""
    cells = table.column(column)
    rounded = [row for row, cell in enumerate(cells) if re.fullmatch(r"\d[.,]\d+E\+\d\d", cell, re.IGNORECASE)]
    if rounded:
        raise table.error(column, rounded, "is an id that a spreadsheet has rounded. Save the column as text.")
    names = [None if is_not_known(cell) or cell.casefold() == "none" else whole_number(cell) for cell in cells]
    return one_spelling(names, key=folded)


def matching_advice(label_table: LabelTable, slides: Collection[str]) -> str:
    """Say which flag would make a table match the slides."""
    table = label_table.table
    for flag, match in (("--slide-column", match_slides), ("--patient-column", owners_by_prefix)):
        for position, column in enumerate(table.names[:200]):
            with suppress(UsageError):
                if column and match({row[position] for row in table.rows} - {""}, slides, ""):
                    if flag == "--patient-column" and label_table.slide_column:
                        return f"Slide names begin with the ids in '{column}': drop the slide column and use {flag}."
                    return f"Column '{column}' does match: try {flag} '{column}'."
    return "Name the right column with --slide-column, or for a table of patients with --patient-column."


def _slide_column(table: Table, labels: LabelSettings, slides: Collection[str]) -> str | None:
    for name in (*labels.slide_column, "slide_id"):
        if table.has(name):
            return name
    for name in table.names:
        if _SLIDE_COLUMN.fullmatch(header_key(name)) and match_slides(table.column(name), slides, str(table.path)):
            return name
    return None


def _evident_patient_columns(table: Table, labels: LabelSettings, wanted: Sequence[str]) -> list[str]:
    """Return `case_id`, and then the columns whose names say that they hold patients."""
    usual = ["case_id"] if table.has("case_id") else []
    in_use = {header_key(name) for name in (labels.target, labels.site_column, *labels.screen, *wanted) if name}
    in_use -= {header_key(name) for name in USUAL_ID_COLUMNS}  # --where may well pick patients by id.
    others = []
    for name in table.names:
        key = short_key(header_key(name))
        if key != "caseid" and key not in in_use and _PATIENT_COLUMN.fullmatch(key):
            values = {cell for cell in table.column(name) if not is_not_known(cell)}
            is_a_yes_or_no = key in ("case", "donor") and len(values) <= 2
            if values and not is_a_yes_or_no:
                others.append(name)
    return usual + others


def _refuse_missing_header(table: Table, key_column: str | None, slides: Collection[str]) -> None:
    """The header is a row of data if what should be a column's name is an id."""
    names = [name for name in ([key_column] if key_column else table.names) if re.search(r"\d", name)]
    with_slides = match_slides(names, slides, str(table.path)).keys() | owners_by_prefix(names, slides, "").values()
    if with_slides:
        raise UsageError(
            f"{table.path} has no header: its first row is data, since {min(with_slides)} is an id. "
            "Add a first row that names the columns, such as slide_id,label."
        )


def _names_nobody(cell: str, slides: Collection[str]) -> bool:
    return not cell or (is_total(cell) and not match_slides([cell], slides, ""))


def _without_repeats_of_slides(found: LabelTable, labels: LabelSettings, wanted: Sequence[str]) -> LabelTable:
    """Pass over patient columns that merely repeat the slides' names, and so name no patients."""
    if not found.slide_column:
        return found
    slide_names = [folded(whole_number(bare_name(cell))) for cell in found.table.column(found.slide_column)]

    def repeats_slides(column: str) -> bool:
        cells = [folded(whole_number(bare_name(cell))) for cell in found.table.column(column)]
        return any(cells) and all(cell in ("", name) for cell, name in zip(cells, slide_names, strict=True))

    columns = found.patient_columns
    if found.patients_named and repeats_slides(columns[0]):
        found = replace(found, patients_named=False)
        columns = tuple(_evident_patient_columns(found.table, labels, wanted))
    return replace(found, patient_columns=tuple(name for name in columns if not repeats_slides(name)))
