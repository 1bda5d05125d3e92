"""Splits written by CLAM, MambaMIL, Patho-Bench and STAMP."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from wsi_pipeline.stages.cohort.identifiers import match_patients, match_slides, natural_order
from wsi_pipeline.stages.cohort.samples import Sample, Split
from wsi_pipeline.stages.errors import UsageError, listing
from wsi_pipeline.stages.tables import Table, is_missing, read_table

PART_NAMES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
_FORMATS = (
    "--splits takes CLAM's splits_<k>.csv (one file or their folder), Patho-Bench's k=all.tsv or STAMP's splits.json."
)

Listed = dict[str, dict[str, list[str]]]  # fold -> part -> names
Kind = Literal["slides", "patients", "either"]


def read_splits(path: Path, samples: Sequence[Sample], warnings: list[str]) -> list[Split]:
    """Read supplied splits as they stand. Where a fold lists no test part, its validation part is the test."""
    listed: Listed = {}
    kind: Kind = "either"
    for file in _files(path):
        folds, kind = _read_file(file)
        listed |= folds
    names = {name for parts in listed.values() for part in parts.values() for name in part}
    members = _members(names, kind, samples, path)

    if strangers := sorted(names - set(members)):
        warnings.append(f"{path} lists {len(strangers)} names with no label or no features: {listing(strangers, 5)}.")
    used = {index for indices in members.values() for index in indices}
    if unused := [sample.id for index, sample in enumerate(samples) if index not in used]:
        warnings.append(f"{path} does not list {len(unused)} labelled bags, which are left out: {listing(unused, 5)}.")

    splits = []
    for fold in sorted(listed, key=natural_order):
        parts = listed[fold]
        if not parts.get("test"):
            parts = {"train": parts.get("train", []), "test": parts.get("validation", [])}
        train, validation, test = (
            tuple(sorted({index for name in parts.get(part, []) for index in members.get(name, [])}))
            for part in ("train", "validation", "test")
        )
        splits.append(Split(fold, train, validation, test))
    return splits


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    for pattern in (r"splits_\d+\.csv", r"splits_\d+_bool\.csv", r"k=all\.tsv", r"splits\.json"):
        if files := sorted(file for file in path.glob("*") if re.fullmatch(pattern, file.name)):
            return files
    raise UsageError(f"{path} holds no split files. {_FORMATS}")


def _read_file(file: Path) -> tuple[Listed, Kind]:
    if file.suffix.lower() == ".json":
        return _read_stamp(file), "patients"
    try:
        table = read_table(file, ["train", "fold_0"])
    except UsageError as error:
        raise UsageError(f"{error} {_FORMATS}") from error
    if table.has("fold_0"):
        by_slide = table.has("slide_id")
        return _read_pathobench(table, "slide_id" if by_slide else "case_id"), "slides" if by_slide else "patients"
    number = re.fullmatch(r"splits_(\d+)(_bool)?", file.stem)
    return {number[1] if number else "0": _read_clam(table)}, "either"


def _read_clam(table: Table) -> dict[str, list[str]]:
    columns = {part: table.column(name) for name, part in PART_NAMES.items() if table.has(name)}
    if {cell.casefold() for cells in columns.values() for cell in cells} <= {"true", "false"}:
        return {
            part: [row[0] for row, cell in zip(table.rows, cells, strict=True) if cell.casefold() == "true"]
            for part, cells in columns.items()
        }
    return {part: _unpadded(cells) for part, cells in columns.items()}


def _unpadded(cells: list[str]) -> list[str]:
    """Drop the blanks below a short list, and the ".0" that pandas adds to whole-number ids beside blanks."""
    names = [cell for cell in cells if cell]
    if len(names) < len(cells) and all(re.fullmatch(r"\d+\.0", name) for name in names):
        return [name.removesuffix(".0") for name in names]
    return names


def _read_pathobench(table: Table, key: str) -> Listed:
    names = table.column(key)
    listed: Listed = {}
    for column in table.names:
        if number := re.fullmatch(r"fold[_ -]?(\d+)", column, re.IGNORECASE):
            cells = {row: cell.casefold() for row, cell in enumerate(table.column(column)) if not is_missing(cell)}
            if unknown := [row for row, cell in cells.items() if cell not in PART_NAMES]:
                raise table.error(column, unknown, "is not train, val or test. Correct it, or empty the cell.")
            listed[number[1]] = defaultdict(list)
            for row, cell in cells.items():
                listed[number[1]][PART_NAMES[cell]].append(names[row])
    return listed


def _read_stamp(file: Path) -> Listed:
    try:
        splits = json.loads(file.read_text(encoding="utf-8-sig"))["splits"]
        return {
            str(fold): {part: [str(name) for name in split[f"{part}_patients"]] for part in ("train", "test")}
            for fold, split in enumerate(splits)
        }
    except OSError as error:
        raise UsageError(f"Cannot read the splits {file}: {error.strerror}. Check the path after --splits.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{file} is not a JSON list 'splits' of train_patients and test_patients ({error}). {_FORMATS}"
        ) from error


def _members(names: set[str], kind: Kind, samples: Sequence[Sample], path: Path) -> dict[str, list[int]]:
    """Return the samples that each name stands for. All names are slides, or all are patients."""
    of_slide = {slide: [index] for index, sample in enumerate(samples) for slide in sample.slides}
    of_patient = defaultdict(list)
    for index, sample in enumerate(samples):
        of_patient[sample.patient].append(index)

    as_slides, as_patients = {}, {}
    if kind != "patients":
        as_slides = {name: of_slide[slide] for name, slide in match_slides(names, of_slide, str(path)).items()}
    if kind != "slides":
        as_patients = {name: of_patient[who] for name, who in match_patients(names, of_patient, str(path)).items()}
    if not as_slides and not as_patients:
        raise UsageError(
            f"{path} matches no labelled slide or patient. It lists {listing(sorted(names), 3) or 'nothing'}; the "
            f"slides are {listing(sorted(of_slide), 3)}; the patients are {listing(sorted(of_patient), 3)}. "
            "Check --splits and --patient-column."
        )
    if len(as_slides) == len(as_patients) and as_slides != as_patients:
        raise UsageError(
            f"{path} could list slides or patients: names such as {listing(sorted(as_slides), 3)} are both. "
            "Put the folds in a column of the label table and use --fold-column."
        )
    return max(as_slides, as_patients, key=len)
