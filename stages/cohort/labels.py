"""From a label table and a list of slides to a cohort."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from wsi_pipeline.stages.cohort.identifiers import (
    bare_name,
    folded,
    match_slides,
    owners_by_prefix,
    tcga_patient,
)
from wsi_pipeline.stages.cohort.records import LabelTable, Record, as_records, read_label_table, read_records
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.cohort.selection import excluded_slides
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table, lines_text
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.task.outcome import Columns

_TCGA_NORMAL_TISSUE = re.compile(r"TCGA-\w\w-\w{4}-1\d", re.IGNORECASE)


def read_cohort(task: Task, labels: LabelSettings, slide_ids: Sequence[str], fold_column: str | None = None) -> Cohort:
    """Match a table of slides or of patients to the slides at hand. The order of neither matters."""
    warnings: list[str] = []
    source = read_records(task, labels, fold_column, warnings)
    slides = sorted(set(slide_ids))
    matched, without_features = _match(source, slides, warnings)
    excluded = set(excluded_slides(labels, slides, warnings))
    if matched.keys() <= excluded:
        raise UsageError(f"--exclude-slides {labels.exclude_slides} leaves no slide of the table. Take some off it.")
    labelled = {slide: each for slide, each in matched.items() if source.is_labelled(each) and slide not in excluded}
    if not labelled:
        outcome = " and ".join(f"'{source.columns[field]}'" for field in source.outcome)
        raise UsageError(
            f"{source.table.path}: none of the {len(matched)} slides that match has a value in {outcome}. "
            "Check that these are the right columns. In a workbook, formulas must have been calculated and saved."
        )

    known = _patients(source, labelled, warnings)
    _check_complete(task, source, labelled)
    # With no patient known, a patient's bag would only be a slide's bag that has lost its slide id.
    level = (labels.level or task.outcome.level) if known else "slide"
    samples = _samples(task, source, labelled, known, by_patient=level == "patient")
    return Cohort(
        task=task.name,
        level=level,
        samples=tuple(samples),
        classes=tuple(
            task.outcome.in_order(sorted({each.label for each in samples if each.label is not None}), labels)
        ),
        patients_known=bool(known),
        without_features=tuple(without_features),
        without_label=tuple(slide for slide in slides if slide not in labelled and slide not in excluded),
        warnings=tuple(warnings),
        task_declared=labels.task is not None,
    )


def slide_values(
    labels: LabelSettings, samples: Sequence[Sample], flags: Mapping[str, str], read: Callable[[Table], Columns]
) -> list[dict[str, Any]]:
    """Return, for each sample, the values that it has in further columns. Its slides must agree on them."""
    table = read_label_table(labels.model_copy(update={"time": None}), flags)
    source = as_records(table, labels, fields := read(table), ())
    found = _match(source, sorted(slide for sample in samples for slide in sample.slides), [])[0]
    bags = {sample.id: [found[slide] for slide in sample.slides if slide in found] for sample in samples}
    merged = source.merge(bags, list(fields), "patient", "A patient's bag needs one value: correct the rows.")
    return [merged[sample.id].values for sample in samples]


def describe_cohort(task: Task, cohort: Cohort) -> str:
    """Say in one line what was read, so that a wrong column or a reversed event flag shows."""
    slides = sum(len(sample.slides) for sample in cohort.samples)
    patients = len({sample.patient for sample in cohort.samples})
    size = f"{slides} slides of {patients} patients" if cohort.patients_known else f"{slides} slides"
    return f"{size}: {task.outcome.describe_outcomes(cohort)}"


def _match(source: LabelTable, slides: list[str], warnings: list[str]) -> tuple[dict[str, Record], list[str]]:
    """Return each slide's record, and the labelled slides or patients that match no slide."""
    key = "slide" if "slide" in source.columns else "patient"
    where = f"{source.table.path}, column '{source.columns[key]}'"
    named = [record for record in source.records if key in record.values]
    names = {record.values[key] for record in named}
    if nameless := [r.lines[0] for r in source.records if key not in r.values and source.is_labelled(r)]:
        warnings.append(f"{where}, {lines_text(nameless)}: a label with no {key} is left out.")

    if key == "slide":
        found = match_slides(names, slides, where)
        group_of = {name: found.get(name, bare_name(name)) for name in names}
        owners = {slide: slide for slide in sorted(found.values())}
    else:
        group_of = {name: name for name in names}
        owners = owners_by_prefix(names, slides, where)
        if normal := [slide for slide in owners if _TCGA_NORMAL_TISSUE.match(slide)]:
            warnings.append(
                f"{len(normal)} slides are normal tissue by their TCGA barcode, yet take their patient's label: "
                f"{listing(normal, 3)}. To leave them out, use a table of slides."
            )
    if not owners:
        raise UsageError(
            f"{where} matches none of the {len(slides)} slides. "
            f"The table has {listing(sorted(names), 3) or 'no names'}; the slides are {listing(slides, 3) or 'none'}. "
            f"{_matching_advice(source, names, slides)}"
        )

    groups = defaultdict(list)
    for record in named:
        groups[group_of[record.values[key]]].append(record)
    fields = [field for field in source.columns if field != "slide"]
    merged = source.merge(groups, fields, key, "Correct or remove the wrong rows.")
    used = set(owners.values())
    unused = [name for name, record in merged.items() if name not in used and source.is_labelled(record)]
    if key == "slide" and (pairs := _zero_padded_pairs(unused, [slide for slide in slides if slide not in owners])):
        warnings.append(
            f"{where}: ids are text, so these do not match: {listing(pairs, 3)}. Restore the leading zeros."
        )
    return {slide: merged[owner] for slide, owner in owners.items()}, unused


def _zero_padded_pairs(names: Sequence[str], slides: Sequence[str]) -> list[str]:
    """Find ids that a spreadsheet has turned into numbers."""
    by_digits = {slide.lstrip("0"): slide for slide in slides if slide.isdigit()}
    digits = {name: name.removesuffix(".0").lstrip("0") for name in names}
    return [f"{name} and {by_digits[digits[name]]}" for name in names if digits[name] in by_digits]


def _matching_advice(source: LabelTable, names: set[str], slides: list[str]) -> str:
    if _zero_padded_pairs(sorted(names), slides):
        return "Ids are text, so 7 is not 007: write them as in the file names."
    for flag, match in (("--slide-column", match_slides), ("--patient-column", owners_by_prefix)):
        for position, column in enumerate(source.table.names):
            with suppress(UsageError):
                if column and match({row[position] for row in source.table.rows} - {""}, slides, ""):
                    if flag == "--patient-column" and "slide" in source.columns:
                        return f"Slide names begin with the ids in '{column}': drop the slide column and use {flag}."
                    return f"Column '{column}' does match: try {flag} '{column}'."
    return "Name the right column with --slide-column, or for a table of patients with --patient-column."


def _patients(source: LabelTable, records: dict[str, Record], warnings: list[str]) -> dict[str, str]:
    """Return the patient of each slide for which the table or a TCGA barcode names one."""
    path, column = source.table.path, source.columns.get("patient")
    stated = {slide: record.values["patient"] for slide, record in records.items() if "patient" in record.values}
    barcodes = {slide: barcode for slide in records if (barcode := tcga_patient(slide))}

    aliases = defaultdict(set)
    for slide in sorted(barcodes.keys() & stated.keys()):
        stated_barcode = tcga_patient(bare_name(stated[slide]))
        if stated_barcode is None:
            aliases[barcodes[slide]].add(stated[slide])
        elif stated_barcode != barcodes[slide]:
            raise UsageError(
                f"{path}, column '{column}', {lines_text(records[slide].lines)}: slide {slide} is given to patient "
                f"{stated[slide]}, against its barcode. Check whether the columns were sorted apart."
            )
    # The table's own name for a TCGA patient stands, unless it would cut that patient in two.
    known = stated | {
        slide: min(aliases[barcode]) if len(aliases[barcode]) == 1 else barcode for slide, barcode in barcodes.items()
    }
    if joined := sorted(barcode for barcode, names in aliases.items() if len(names) > 1):
        warnings.append(f"{path}, column '{column}' has several names for {listing(joined)}; the barcode is used.")

    unknown = [slide for slide in records if slide not in known]
    if unknown and column:
        raise UsageError(
            f"{path}, column '{column}', {lines_text([line for slide in unknown for line in records[slide].lines])}: "
            f"no patient for {listing(unknown, 3)}. Fill in every row, so that folds keep patients apart."
        )
    if unknown:
        likely = [name for name in source.table.names if re.search("patient|case|subject", folded(name))]
        warnings.append(
            f"{path} has no patient column, so each of {len(unknown)} slides counts as its own patient. If patients "
            f"have several slides, scores will be too high: name the column with --patient-column"
            + (f" (perhaps '{likely[0]}')." if likely else ".")
        )
    return known


def _check_complete(task: Task, source: LabelTable, records: dict[str, Record]) -> None:
    for field in ("site", "fold"):
        blank = [line for record in records.values() if field not in record.values for line in record.lines]
        if field in source.columns and blank:
            raise UsageError(
                f"{source.table.path}, column '{source.columns[field]}', {lines_text(blank)}: no value. "
                f"Give every labelled slide a {field}, or leave out --{field}-column."
            )
    faults: dict[tuple[str, str], list[int]] = defaultdict(list)
    for record in records.values():
        if fault := task.outcome.fault(record.values):
            faults[fault] += record.lines
    for (field, message), lines in faults.items():
        raise UsageError(f"{source.table.path}, column '{source.columns[field]}', {lines_text(lines)}: {message}")


def _samples(
    task: Task, source: LabelTable, records: dict[str, Record], known: dict[str, str], by_patient: bool
) -> list[Sample]:
    slides_of = defaultdict(list)
    for slide in records:
        slides_of[known.get(slide, slide)].append(slide)
    groups = {patient: [records[slide] for slide in slides] for patient, slides in slides_of.items()}

    outcome = source.outcome
    source.merge(groups, ["site"], "patient", "--site-column needs one site for each patient.")
    if remedy := task.outcome.one_outcome_a_patient:
        source.merge(groups, outcome, "patient", remedy)
    if by_patient:
        source.merge(groups, outcome, "patient", "A patient's bag needs one label: correct them, or use --level slide.")
        source.merge(groups, ["fold"], "patient", "Put all of a patient's slides in one fold.")

    samples = []
    for patient, slides in slides_of.items():
        for bag in [slides] if by_patient else [[slide] for slide in slides]:
            values: dict[str, Any] = records[bag[0]].values | {"patient": patient}
            samples.append(Sample(id=patient if by_patient else bag[0], slides=tuple(bag), **values))
    return sorted(samples, key=lambda sample: sample.id)
