"""Splits written by CLAM, MambaMIL, Patho-Bench and STAMP, or kept as a file for each part."""

import glob
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from wsi_pipeline.stages.cohort.identifiers import match_patients, match_slides, natural_order
from wsi_pipeline.stages.cohort.samples import Sample, Split
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.cohort.splits.folders import PART_NAMES, part_files
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table, is_missing, is_table, read_table, table_stem

_FORMATS = (
    "--splits takes a run's name or its splits.csv, CLAM's splits_<k>.csv (one file or their folder), Patho-Bench's "
    "k=all.tsv, STAMP's splits.json, or folders of train.csv and test.csv."
)
_NO_HEADER = "ids"

Listed = dict[str, dict[str, list[str]]]  # fold -> part -> names
Kind = Literal["slides", "patients", "either"]


def read_splits(path: Path, samples: Sequence[Sample], labels: LabelSettings, warnings: list[str]) -> list[Split]:
    """Read supplied splits as they stand. Where a fold lists no test part, its validation part is the test."""
    listed, kind = _read_folds(path, labels)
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


def _read_folds(path: Path, labels: LabelSettings) -> tuple[Listed, Kind]:
    """`path` is a file, a folder, or a pattern that matches some of either."""
    if path.exists() and not path.is_dir():
        return _read_file(path, labels)
    places = sorted(path.glob("[!.]*") if path.is_dir() else map(Path, glob.glob(str(path))))  # noqa: PTH207 (absolute)
    if not places and not path.is_dir():
        raise UsageError(f"Cannot read the splits {path}: there is no such file or folder, nor run. Check the path.")
    for pattern in (r"splits_\d+", r"splits_\d+_bool", "k=all", "splits"):
        files = [
            file for file in places if is_table(file.name) and re.fullmatch(pattern, table_stem(file.name).lower())
        ]
        listed: Listed = {}
        for file in files:
            folds, kind = _read_file(file, labels)
            if any(listed.setdefault(fold, parts) != parts for fold, parts in folds.items()):
                raise UsageError(f"{file} gives a fold that another file beside it gives otherwise. Keep one of them.")
        if listed:
            return listed, kind
    if by_fold := part_files(places, path):
        return _read_parts(by_fold, labels)
    raise UsageError(f"{path} holds no split files. {_FORMATS}")


def _read_file(file: Path, labels: LabelSettings) -> tuple[Listed, Kind]:
    if file.suffix.lower() == ".json":
        return _read_stamp(file), "patients"
    try:
        table = read_table(file, ["train", "fold_0", "fold_1"])
    except UsageError as error:
        raise UsageError(f"{error} {_FORMATS}") from error
    if table.has("fold_0") or table.has("fold_1"):
        column, kind = _id_column([table], labels)
        return _read_pathobench(table, column), kind
    number = re.fullmatch(r"splits_(\d+)(_bool)?", table_stem(file.name).lower())
    return {number[1] if number else "0": _read_clam(table, labels)}, "either"


def _read_parts(files: dict[str, dict[str, Path]], labels: LabelSettings) -> tuple[Listed, Kind]:
    wanted = list(_id_columns(labels))
    tables = {file: read_table(file, wanted, _NO_HEADER) for parts in files.values() for file in parts.values()}
    column, kind = _id_column(list(tables.values()), labels)
    listed = {
        fold: {part: list(filter(None, tables[file].column(column))) for part, file in parts.items()}
        for fold, parts in files.items()
    }
    return listed, kind


def _id_columns(labels: LabelSettings) -> dict[str, Kind]:
    """The columns that may hold the ids, in order of preference: slides say more than their patients do."""
    slides: dict[str, Kind] = dict.fromkeys([*labels.slide_column, "slide_id"], "slides")
    return slides | dict.fromkeys([*labels.patient_column, "case_id"], "patients")


def _id_column(tables: list[Table], labels: LabelSettings) -> tuple[str, Kind]:
    columns: dict[str, Kind] = {**_id_columns(labels), _NO_HEADER: "either"}
    for column, kind in columns.items():
        if all(table.has(column) for table in tables):
            return column, kind
    raise UsageError(
        f"{listing([str(table.path) for table in tables], 3)}: the ids must be in one column throughout, called "
        f"{' or '.join(_id_columns(labels))}. Rename it."
    )


def _read_clam(table: Table, labels: LabelSettings) -> dict[str, list[str]]:
    """Read a list of ids under each part, or else a column of ids with a tick under each one's part."""
    columns = {part: table.column(name) for name, part in PART_NAMES.items() if table.has(name)}
    marks = {cell.casefold() for cells in columns.values() for cell in cells} - {""}
    others = [position for position, name in enumerate(table.names) if name.casefold() not in PART_NAMES]
    if not others or not (marks <= {"true", "false"} or (marks <= {"0", "1"} and len(table.rows) > 2)):
        return {part: list(filter(None, cells)) for part, cells in columns.items()}
    named = [table.column(name) for name in _id_columns(labels) if table.has(name)]
    ids = named[0] if named else [row[others[0]] for row in table.rows]
    return {
        part: [name for name, cell in zip(ids, cells, strict=True) if cell.casefold() in ("true", "1")]
        for part, cells in columns.items()
    }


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

    as_slides = {}
    as_patients = {}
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
