"""Clinical columns as covariates: numbers, steps of a stage or grade, or categories."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from wsi_pipeline.stages.cohort.columns import read_groups
from wsi_pipeline.stages.cohort.grades import step_of
from wsi_pipeline.stages.cohort.identifiers import folded
from wsi_pipeline.stages.cohort.labels import slide_values
from wsi_pipeline.stages.cohort.samples import Cohort, Covariate, Sample, Value
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import MAYBE_MISSING, Table, is_missing
from wsi_pipeline.stages.common.task.outcome import Columns

AS_CATEGORY, MOST_CATEGORIES = ":category", 60
NUMBER = re.compile(r"[+-]?(?!0\d)[\d.,]*\d(e[+-]?\d+)?", re.IGNORECASE)  # A leading zero marks a code.
NOT_KNOWN = MAYBE_MISSING - {"none"}  # "None" is as often an answer, as to a treatment.


def with_covariates(
    cohort: Cohort, labels: LabelSettings, subgroups: str | None, trained: Sequence[Covariate] | None = None
) -> Cohort:
    """Add each sample's covariates and subgroup. New slides' are read as those that a model was `trained` on were."""
    asked = [each.name for each in trained] if trained is not None else list(labels.covariates)
    if not asked and not subgroups:
        return cohort
    names, kinds = [name.removesuffix(AS_CATEGORY) for name in asked], list[Covariate]()
    if not labels.file:
        raise UsageError(f"This needs the columns {listing([*names, *filter(None, [subgroups])])}. Give --labels.")

    def read(table: Table) -> Columns:
        kinds.extend(trained or (_kind(table, *each) for each in zip(names, asked, strict=True)))
        columns: Columns = {str(number): (each.name, read_covariate(table, each)) for number, each in enumerate(kinds)}
        return columns | ({"group": (subgroups, read_groups(table, subgroups))} if subgroups else {})

    flags = dict.fromkeys(names, "--covariates") | ({subgroups: "--subgroups"} if subgroups else {})
    samples = tuple(
        replace(sample, covariates=tuple(found.get(str(n)) for n in range(len(names))), group=found.get("group"))
        for sample, found in zip(cohort.samples, slide_values(labels, cohort.samples, flags, read), strict=True)
    )
    warnings = list(cohort.warnings)
    for number, each in enumerate(kinds):
        values = [sample.covariates[number] for sample in samples]
        if trained is None:
            kinds[number] = _checked(each, values)
        elif strange := sorted({str(value) for value in values if each.levels and value not in (None, *each.levels)}):
            warnings.append(f"The model never saw {each.name} {listing(strange)}, and takes that as missing.")
        if trained and (blank := [sample.id for sample, value in zip(samples, values, strict=True) if value is None]):
            warnings.append(f"{len(blank)} have no {each.name}, so it is filled in: {listing(blank)}")
    return replace(cohort, samples=samples, covariates=tuple(kinds), warnings=tuple(warnings))


def read_covariate(table: Table, covariate: Covariate) -> list[Value]:
    cells = table.column(name := covariate.name)
    if covariate.kind == "number":
        return list(table.numbers(name))
    if covariate.kind == "category":
        spelling = {folded(level): level for level in covariate.levels}
        return [
            None if not cell or _is_blank(cell) else spelling.get(folded(cell), cell)
            for cell in read_groups(table, name)
        ]
    steps = {cell: step_of(cell.removesuffix(".0")) for cell in cells if not _is_blank(cell)}
    if odd := [row for row, cell in enumerate(cells) if cell in steps and not steps[cell]]:
        raise table.error(name, odd, "is no stage or grade. Write it as the others are, or leave the cell empty.")
    return [float(step[0]) if (step := steps.get(cell)) and step[0] is not None else None for cell in cells]


def describe_covariates(cohort: Cohort) -> list[str]:
    """Say how each column was read, counting patients."""
    lines, patients = [], one_each(cohort.samples)
    for number, each in enumerate(cohort.covariates):
        known = [value for sample in patients if (value := sample.covariates[number]) is not None]
        counts = listing(
            [
                f"{value:g} ({n})" if isinstance(value, float) else f"{value} ({n})"
                for value, n in sorted(Counter(known).items())
            ]
        )
        how = {
            "category": f"categories {counts}",
            "step": f"ordered steps {counts}, with any letter dropped and X as missing",
        }
        read = how.get(each.kind) or f"a number from {np.min(known):g} to {np.max(known):g}"
        lines.append(f"{each.name}: {read}; {len(patients) - len(known)} missing")
    return lines


def one_each(samples: Sequence[Sample]) -> list[Sample]:
    """Return one sample of each patient."""
    return list({sample.patient: sample for sample in samples}.values())


def _is_blank(cell: str) -> bool:
    return is_missing(cell) or cell.casefold() in NOT_KNOWN


def _kind(table: Table, name: str, asked: str) -> Covariate:
    """A column that is mostly of one kind is of that kind, so that a stray cell is an error and no category."""
    cells = [cell for cell in table.column(name) if not _is_blank(cell)]
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
    steps = sum(bool(step_of(cell)) and not cell.isdigit() for cell in cells)
    kind: Literal["number", "step", "category"] = "category"
    if asked == name and (numbers + steps) >= 0.8 * len(cells) and not any(re.fullmatch(r"0\d+", c) for c in cells):
        kind = "step" if steps else "number"
    return Covariate(name, kind)


def _checked(covariate: Covariate, values: Sequence[Value]) -> Covariate:
    distinct = sorted({str(value) for value in values if value is not None})
    if not distinct:
        raise UsageError(f"--covariates: no labelled slide has a value of '{covariate.name}'. Leave it out.")
    if covariate.kind == "category" and len(distinct) > min(MOST_CATEGORIES, max(2, len(values) // 2)):
        raise UsageError(
            f"--covariates: '{covariate.name}' has {len(distinct)} different values that are not all numbers, such as "
            f"{listing(distinct, 4)}. Write plain numbers, join them into a few categories, or leave it out."
        )
    return replace(covariate, levels=tuple(distinct)) if covariate.kind == "category" else covariate
