"""splits.csv, which every run writes: a row for each fold and bag. Read back, it keeps its patients where they were."""

from collections.abc import Sequence
from pathlib import Path

from wsi_pipeline.stages.cohort.samples import Cohort, Split
from wsi_pipeline.stages.cohort.splits.stratify import draw_folds, lot
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table, plain_text, read_table, write_csv
from wsi_pipeline.stages.common.task import Task

SPLITS_FILE = "splits.csv"
COLUMNS = ("fold", "part", "case_id")
PARTS = ("train", "validation", "test")

Placing = dict[str, str]
"""One bag's part in each fold, by the fold's name."""


def splits_text(cohort: Cohort, splits: Sequence[Split]) -> str:
    rows = []
    for split in splits:
        for part in PARTS:
            for index in getattr(split, part):
                sample = cohort.samples[index]
                slide = {"slide_id": sample.id} if cohort.level == "slide" else {}
                rows.append({"fold": split.name, "part": part, "case_id": sample.patient, **slide})
    return write_csv(rows)


def own_table(path: Path) -> Table | None:
    """Return the table if `path` is a splits.csv, or a folder that has one. Another tool's file gives None."""
    file = path / SPLITS_FILE if path.is_dir() else path
    if file.suffix.lower() != ".csv" or not file.is_file():
        return None
    try:
        table = read_table(file, COLUMNS)
    except UsageError:  # The reader of other tools' files says what is wrong with it, if anything is.
        return None
    return table if all(map(table.has, COLUMNS)) else None


def kept_splits(
    table: Table, task: Task, cohort: Cohort, groups: Sequence[str], share: float, seed: int, warnings: list[str]
) -> list[Split]:
    """Return the table's folds for today's cohort, with its new patients added.

    Args:
        groups: For each sample, the group that it must share a test fold with.
        share: The chance that a new training patient is a validation patient.
    """
    known = _known_placings(table, cohort)
    folds = list(dict.fromkeys(map(plain_text, table.column("fold"))))
    tested_in = {index: [fold for fold in folds if placing.get(fold) == "test"] for index, placing in known.items()}
    new = [index for index in range(len(cohort.samples)) if index not in known]
    test_fold = {groups[index]: tested[0] for index, tested in tested_in.items() if tested}
    is_cross_validation = len(folds) > 1 and all(len(tested) == 1 for tested in tested_in.values())
    if new and is_cross_validation:
        fixed = {group: folds.index(fold) for group, fold in test_fold.items()}
        drawn = draw_folds(task, cohort.samples, groups, len(folds), seed, fixed)
        test_fold = {group: folds[number] for group, number in zip(groups, drawn, strict=True)}

    validated = {fold for placing in known.values() for fold, part in placing.items() if part == "validation"}
    of_unit = {cohort.samples[index].unit: placing for index, placing in known.items()}
    placings = dict(known)
    for index in new:
        unit = cohort.samples[index].unit
        validating = [fold for fold in validated if lot(seed, "validation", fold, unit) < share]
        placing = dict.fromkeys(folds, "train") | dict.fromkeys(validating, "validation")
        if groups[index] in test_fold:
            placing[test_fold[groups[index]]] = "test"
        placings[index] = of_unit.get(unit, placing)
    if new:
        patients = sorted({cohort.samples[index].patient for index in new})
        fate = "are spread over its folds" if is_cross_validation else "join its training patients"
        warnings.append(f"{len(patients)} patients are not in {table.path}, and {fate}: {listing(patients)}.")

    def members(fold: str, part: str) -> tuple[int, ...]:
        return tuple(sorted(index for index, placing in placings.items() if placing.get(fold) == part))

    return [Split(fold, members(fold, "train"), members(fold, "validation"), members(fold, "test")) for fold in folds]


def _known_placings(table: Table, cohort: Cohort) -> dict[int, Placing]:
    """Return the placing of each sample that the table lists, by its slide or else by its patient."""
    folds, parts, patients = (list(map(plain_text, table.column(name))) for name in COLUMNS)
    if unknown := [row for row, part in enumerate(parts) if part not in PARTS]:
        raise table.error("part", unknown, "is not train, validation or test. Correct it.")
    slides = list(map(plain_text, table.column("slide_id"))) if table.has("slide_id") else [""] * len(parts)
    of_slide: dict[str, Placing] = {}
    of_patient: dict[str, Placing] = {}
    for row, (fold, part, patient, slide) in enumerate(zip(folds, parts, patients, slides, strict=True)):
        of_patient.setdefault(patient, {}).setdefault(fold, part)
        listed_as = of_slide.setdefault(slide, {}) if slide else of_patient[patient]
        if listed_as.setdefault(fold, part) != part:
            raise table.error("part", [row], f"puts {slide or patient} in a second part of fold {fold}. Keep one.")

    known = {}
    for index, sample in enumerate(cohort.samples):
        by_slide = next((of_slide[slide] for slide in sample.slides if slide in of_slide), None)
        if placing := by_slide or of_patient.get(sample.patient):
            known[index] = placing
    if not known:
        raise UsageError(
            f"{table.path} lists none of this cohort's patients, but {listing(sorted(of_patient), 3)}. Check --splits."
        )
    return known
