"""Clinical columns as covariates: numbers, steps of a stage or grade, or categories."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from wsi_pipeline.stages.cohort.columns import read_groups
from wsi_pipeline.stages.cohort.grades import step_of
from wsi_pipeline.stages.cohort.joining import Column, JoinedTables, MatchedTable
from wsi_pipeline.stages.cohort.samples import Cohort, Covariate, Notes, Sample, Value, one_each
from wsi_pipeline.stages.cohort.spelling import value_key
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table, is_not_known

AS_CATEGORY = ":category"
MOST_CATEGORIES = 60
NUMBER = re.compile(r"[+-]?(?!0\d)[\d.,]*\d(e[+-]?\d+)?", re.IGNORECASE)  # A leading zero marks a code.
ONE_VALUE_A_BAG = "A patient's bag needs one value: correct the rows."


def learn_covariates(
    tables: JoinedTables, asked: Sequence[str], samples: Sequence[Sample]
) -> tuple[list[Sample], tuple[Covariate, ...]]:
    """Add the columns of `--covariates` to a training cohort's samples, and return how each column was read."""
    covariates = []
    columns = []
    for text in asked:
        column = tables.column(text.removesuffix(AS_CATEGORY), "--covariates")
        covariate = Covariate(column.name, "category") if text.endswith(AS_CATEGORY) else _evident_kind(column)
        values = values_by_bag(column, _read(column, covariate), samples)
        covariates.append(_with_known_values(covariate, values))
        columns.append(values)
    filled = [
        replace(sample, covariates=tuple(values[row] for values in columns)) for row, sample in enumerate(samples)
    ]
    return filled, tuple(covariates)


def apply_covariates(
    tables: JoinedTables, covariates: Sequence[Covariate], samples: Sequence[Sample], notes: Notes
) -> list[Sample]:
    """Add a model's covariates to new samples.

    A value that the model cannot use is taken as missing, and the sample's `covariate_note` says so.
    """
    columns = []
    problems = defaultdict(list)
    for covariate in covariates:
        column = tables.column(covariate.name, "The model takes covariates")
        values = values_by_bag(column, _read(column, covariate), samples)
        faults = [_fault(covariate, value) for value in values]
        columns.append([None if fault else value for value, fault in zip(values, faults, strict=True)])
        affected = defaultdict(list)
        for sample, value, fault in zip(samples, values, faults, strict=True):
            if fault:
                problems[sample.id].append(f"{covariate.name} {_shown(value)}{fault}")
                affected[fault].append(sample.id if value is None else f"{sample.id} ({_shown(value).strip()})")
        for fault, names in affected.items():
            notes.warnings.append(f"For {len(names)}, {covariate.name} {fault}, so it is filled in: {listing(names)}")
    return [
        replace(
            sample,
            covariates=tuple(values[row] for values in columns),
            covariate_note="; ".join(problems[sample.id]) or None,
        )
        for row, sample in enumerate(samples)
    ]


def with_given_covariates(sample: Sample, covariates: Sequence[Covariate], given: Mapping[str, object]) -> Sample:
    """Add covariates that a program gives by name. They are read and checked as a table's row would be."""
    names = [covariate.name for covariate in covariates]
    if lacking := [name for name in names if name not in given]:
        raise UsageError(f"This model also takes covariates={{...}} with {listing(lacking)}. None means missing.")
    cells = ["" if given[name] is None else str(given[name]).strip() for name in names]
    row = MatchedTable(Table(Path("covariates"), names, [cells], [1]), {"": [0]}, named_itself=(), absent={})
    (filled,) = apply_covariates(JoinedTables((row,)), covariates, [replace(sample, slides=("",))], Notes())
    return replace(filled, slides=sample.slides)


def values_by_bag(column: Column, values: Sequence[Value], samples: Sequence[Sample]) -> list[Any]:
    """Return each sample's value, from one for each row. A bag's slides must agree."""
    bags = {sample.id: sample.slides for sample in samples}
    slides = [slide for sample in samples for slide in sample.slides]
    found = column.by_slide(values, slides).by_patient(bags, ONE_VALUE_A_BAG)
    return [found.get(sample.id) for sample in samples]


def evident_values(column: Column, as_groups: bool = False) -> list[Value]:
    """Read any column for a test: as numbers if it has over two different numbers or stages, and else as groups."""
    values = [] if as_groups else _read(column, _evident_kind(column))
    if len({value for value in values if isinstance(value, float)}) > 2:
        return values
    return _read(column, Covariate(column.name, "category"))


def describe_covariates(cohort: Cohort) -> list[str]:
    """Say how each column was read, counting patients."""
    patients = one_each(cohort.samples)
    lines = []
    for number, covariate in enumerate(cohort.covariates):
        known = Counter(sample.covariates[number] for sample in patients if sample.covariates[number] is not None)
        values = sorted(known, key=lambda value: value or 0)
        counts = listing([f"{_shown(value)}({known[value]})" for value in values])
        if covariate.kind == "category":
            read = f"categories {counts}"
        elif covariate.kind == "step":
            read = f"ordered steps {counts}, with any letter dropped and X as missing"
        else:
            read = f"a number from {values[0]:g} to {values[-1]:g}" if values else "a number"
        lines.append(f"{covariate.name}: {read}; {len(patients) - known.total()} missing")
    return lines


def _read(column: Column, covariate: Covariate) -> list[Value]:
    if covariate.kind == "number":
        return list(column.numbers())
    if covariate.kind == "category":
        spelling = {value_key(level): level for level in covariate.levels}
        names = read_groups(column)
        return [None if not name or is_not_known(name) else spelling.get(value_key(name), name) for name in names]
    steps = {cell: step_of(cell) for cell in set(column.cells) if not is_not_known(cell)}
    if odd := [row for row, cell in enumerate(column.cells) if cell in steps and not steps[cell]]:
        raise column.error(odd, "is no stage or grade. Write it as the others are, or leave the cell empty.")
    ranks = {cell: float(step.rank) for cell, step in steps.items() if step and step.rank is not None}
    return [ranks.get(cell) for cell in column.cells]


def _evident_kind(column: Column) -> Covariate:
    """A column that is mostly of one kind is of that kind, so that a stray cell is an error and no category."""
    cells = [cell for cell in column.cells if not is_not_known(cell)]
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
    steps = sum(bool(step_of(cell)) and not NUMBER.fullmatch(cell) for cell in cells)
    has_codes = any(re.fullmatch(r"0\d+", cell) for cell in cells)
    if numbers + steps < 0.8 * len(cells) or has_codes:
        return Covariate(column.name, "category")
    return Covariate(column.name, "step" if steps else "number")


def _with_known_values(covariate: Covariate, values: Sequence[Value]) -> Covariate:
    known = [value for value in values if value is not None]
    if not known:
        raise UsageError(f"--covariates: no labelled slide has a value of '{covariate.name}'. Leave it out.")
    if covariate.kind != "category":
        return replace(covariate, limits=plausible_limits([float(value) for value in known]))
    levels = sorted(set(map(str, known)))
    if len(levels) > min(MOST_CATEGORIES, max(2, len(values) // 2)):
        raise UsageError(
            f"--covariates: '{covariate.name}' has {len(levels)} different values that are not all numbers, such as "
            f"{listing(levels, 4)}. Write plain numbers, join them into a few categories, or leave it out."
        )
    return replace(covariate, levels=tuple(levels))


def plausible_limits(values: Sequence[float]) -> tuple[float, float]:
    """Widen the range of training values by its own length on each side, and round it so that it shows nobody's value.

    Values that are all well above zero keep a limit above zero, which catches years where days were meant.
    """
    low = min(values)
    high = max(values)
    span = (high - low) or abs(high) or 1
    lowest = max(low - span, low / 4) if low > span / 10 else low - span
    return _one_digit(lowest, math.floor), _one_digit(high + span, math.ceil)


def _one_digit(value: float, rounding: Callable[[float], int]) -> float:
    """Round to one significant digit."""
    if not value:
        return 0.0
    unit = 10.0 ** math.floor(math.log10(abs(value)))
    return float(f"{rounding(value / unit) * unit:.2g}")


def _fault(covariate: Covariate, value: Value) -> str | None:
    """Return why a model cannot use a value, as the end of a sentence."""
    if value is None:
        return "is missing"
    if covariate.kind == "category":
        return None if value in covariate.levels else "is a category that the model never saw"
    if covariate.limits and not covariate.limits[0] <= float(value) <= covariate.limits[1]:
        return "is far outside the values of training, perhaps in another unit"
    return None


def _shown(value: Value) -> str:
    """Write a value with a space after it, and nothing for a missing one."""
    if value is None:
        return ""
    return f"{value:g} " if isinstance(value, float) else f"{value} "
