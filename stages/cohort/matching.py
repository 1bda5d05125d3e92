"""Matching the rows of label tables to slides, and learning each slide's patient on the way.

Tables of slides come first, since they may name the patients. A table of patients then reaches a slide through that
patient, through the patient in the slide's id, or by an id that begins the slide's name.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from wsi_pipeline.stages.cohort.identifiers import (
    barcode_patient,
    bare_name,
    folded,
    match_patients,
    match_slides,
    owners_by_prefix,
)
from wsi_pipeline.stages.cohort.joining import Column, JoinedTables, MatchedTable
from wsi_pipeline.stages.cohort.label_tables import LabelTable, matching_advice, read_patient_ids
from wsi_pipeline.stages.cohort.patients import Patients, patients_in_names, refuse_rival_column
from wsi_pipeline.stages.cohort.samples import Notes
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import lines_text


@dataclass(frozen=True)
class Matched:
    """`listed` has every slide that the tables name, at hand or not, with its patient."""

    tables: JoinedTables
    patients: Patients
    listed: tuple[tuple[str, str], ...]


def match_tables(tables: Sequence[LabelTable], slides: Collection[str], pattern: str | None, notes: Notes) -> Matched:
    """Match every table's selected rows to the slides. `pattern` is that of `--patient-pattern`."""
    in_names = patients_in_names(slides, pattern)
    tables = [_as_table_of_slides(found, slides) for found in tables]
    matched = []
    patient_cells = []
    listed: set[tuple[str, str]] = set()
    for found in tables:
        if found.slide_column:
            matched.append(_match_table_of_slides(found, slides, notes))
            if column := _patient_column(found, pattern):
                patient_cells.append((column, matched[-1]))
                names = zip(found.table.column(found.slide_column), read_patient_ids(found.table, column), strict=True)
                listed |= {(slide, patient) for slide, patient in names if slide and patient}

    stated, places = _stated_patients(patient_cells)
    columns = [column for column, _ in patient_cells]
    for found in tables:
        if not found.slide_column:
            # With a pattern, the user has said which part of a name is the patient.
            unclaimed = {slide for slide in slides if slide not in stated and not (pattern and slide in in_names)}
            column, owners = _owners(found, stated, in_names, unclaimed)
            matched.append(_match_table_of_patients(found, column, owners, slides, notes))
            stated = {slide: owners[slide] for slide in matched[-1].rows_of} | stated
            columns.append(column)

    patients = Patients.combine(stated, in_names, places, tuple(dict.fromkeys(columns)), pattern, notes)
    return Matched(JoinedTables(tuple(matched)), patients, tuple(sorted(listed)))


def _as_table_of_slides(found: LabelTable, slides: Collection[str]) -> LabelTable:
    """A table whose "patients" are just the slides' names is a table of slides."""
    if found.slide_column:
        return found
    column, *others = found.patient_columns
    names = found.table.column(column)
    named = set(match_slides(names, slides, found.place(column)).values())
    if not named or not named.issuperset(owners_by_prefix(filter(None, names), slides, found.place(column))):
        return found
    return replace(found, slide_column=column, patient_columns=tuple(others), patients_named=False)


def _match_table_of_slides(found: LabelTable, slides: Collection[str], notes: Notes) -> MatchedTable:
    assert found.slide_column
    names = found.table.column(found.slide_column)
    slide_of = match_slides(filter(None, names), slides, found.place(found.slide_column))
    slides_of = {name: [slide] for name, slide in slide_of.items()}
    return _matched(found, found.slide_column, names, slides_of, set(slide_of.values()), slides, notes)


def _match_table_of_patients(
    found: LabelTable, column: str, owners: Mapping[str, str], slides: Collection[str], notes: Notes
) -> MatchedTable:
    slides_of = defaultdict(list)
    for slide, patient in owners.items():
        slides_of[patient].append(slide)
    # An id that goes on after the patient's barcode names one sample.
    samples = {slide for slide, name in owners.items() if barcode_patient(name) not in (None, name.upper())}
    return _matched(found, column, read_patient_ids(found.table, column), slides_of, samples, slides, notes)


def _matched(
    found: LabelTable,
    column: str,
    names: Sequence[str | None],
    slides_of: Mapping[str, Sequence[str]],
    named_itself: set[str],
    slides: Collection[str],
    notes: Notes,
) -> MatchedTable:
    if not slides_of:
        raise UsageError(
            f"{found.place(column)} matches none of the {len(slides)} slides. "
            f"The table has {listing(sorted({name for name in names if name}), 3) or 'no names'}; "
            f"the slides are {listing(sorted(slides), 3) or 'none'}. {matching_advice(found, slides)}"
        )
    rows_of = defaultdict(list)
    absent = {}
    nameless = []
    for position, row in enumerate(found.selected):
        name = names[row]
        if not name:
            nameless.append(found.table.lines[row])
        elif name not in slides_of:
            absent[position] = bare_name(name)
        else:
            for slide in slides_of[name]:
                rows_of[slide].append(position)
    if nameless:
        notes.warnings.append(f"{found.place(column)}, {lines_text(nameless)}: a row with no id is left out.")
    return MatchedTable(found.table.only_rows(found.selected), dict(rows_of), named_itself & rows_of.keys(), absent)


def _patient_column(found: LabelTable, pattern: str | None) -> str | None:
    """Choose the column of a table of slides that names the patients. A pattern settles any doubt."""
    if found.patients_named:
        return found.patient_columns[0]
    if pattern or not found.patient_columns:
        return "case_id" if "case_id" in found.patient_columns else None
    column, *rivals = found.patient_columns
    for rival in rivals:
        refuse_rival_column(found.table.only_rows(found.selected), column, rival)
    return column


def _stated_patients(cells: Sequence[tuple[str, MatchedTable]]) -> tuple[dict[str, str], Column | None]:
    """Return the patient that tables of slides give each slide, and those tables' patient columns as one."""
    if not cells:
        return {}, None
    name = cells[0][0]
    parts = []
    for column, matched in cells:
        rows = [[patient or ""] for patient in read_patient_ids(matched.table, column)]
        parts.append(replace(matched, table=replace(matched.table, names=[name], rows=rows)))
    joined = Column(name, tuple(parts))
    first_spelling = {folded(cell): cell for cell in reversed(joined.cells)}
    return joined.by_slide([first_spelling[folded(cell)] or None for cell in joined.cells]).values, joined


def _owners(
    found: LabelTable, stated: Mapping[str, str], in_names: Mapping[str, str], unclaimed: Collection[str]
) -> tuple[str, dict[str, str]]:
    """Return the column of a table of patients that reaches the most slides, and each such slide's id in it."""

    def owners_in(column: str) -> dict[str, str]:
        names = {name for name in read_patient_ids(found.table, column) if name}
        owners: dict[str, str] = {}
        for patient_of in (in_names, stated):
            name_of = {
                who: name for name, who in match_patients(names, patient_of.values(), found.place(column)).items()
            }
            owners |= {slide: name_of[patient] for slide, patient in patient_of.items() if patient in name_of}
        # A barcode's slides may still be listed by their sample.
        by_name = [slide for slide in {*unclaimed, *in_names} if slide in unclaimed or barcode_patient(slide)]
        return owners | owners_by_prefix(names, by_name, found.place(column))

    candidates = {column: owners_in(column) for column in found.patient_columns}
    best = max(candidates, key=lambda column: len(candidates[column]))
    return best, candidates[best]
