"""Folds that are kept as a file for each part, such as fold_0/train.csv or test_0.csv."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import is_table, table_stem

PART_NAMES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
_PART = re.compile(rf"(?<![a-z])({'|'.join(PART_NAMES)})(?![a-z])")


def part_files(places: Sequence[Path], source: Path) -> dict[str, dict[str, Path]]:
    """Return each fold's file for each part. What is left of a file's path without the part tells its fold."""
    found: dict[str, dict[str, Path]] = defaultdict(dict)
    for file in _tables(places):
        stem = table_stem(file.name).lower()
        parts = _PART.findall(stem)
        if len(parts) == 1:
            fold = f"{file.parent.absolute().name}/{_PART.sub('*', stem)}"
            part = PART_NAMES[parts[0]]
            other = found[fold].setdefault(part, file)
            if other != file:
                raise UsageError(f"{other} and {file} both list one fold's {part} part. Keep one of them.")

    # A fold that has lost its test file must not pass for one that reports its validation part.
    present = {part for files in found.values() for part in files}
    needed = present | {"train"} | (set() if "validation" in present else {"test"})
    for files in found.values():
        if lacking := sorted(needed - set(files)):
            raise UsageError(
                f"{listing([str(file) for file in files.values()])}: this fold has no {' or '.join(lacking)} file of "
                f"a like name. Add it, or move these out of {source}."
            )
    return dict(zip(_fold_numbers(list(found), source), found.values(), strict=True))


def _fold_numbers(folds: list[str], source: Path) -> Sequence[str]:
    """Name each fold by the one number in which their paths differ."""
    if len(folds) < 2:
        return [(re.findall(r"\d+", fold) or ["0"])[-1] for fold in folds]
    if len({re.sub(r"\d+", "0", fold) for fold in folds}) == 1:
        numbers = zip(*(re.findall(r"\d+", fold) for fold in folds), strict=True)
        differing = [in_each_fold for in_each_fold in numbers if len(set(in_each_fold)) > 1]
        if len(differing) == 1:
            return differing[0]
    raise UsageError(
        f"{source} holds the folds of more than one study: {listing(sorted(folds), 6)}. Give a folder with one "
        "study's folds, whose names differ only in one number, or a quoted pattern that matches them."
    )


def _tables(places: Sequence[Path]) -> list[Path]:
    """List the tables among these files and in these folders."""
    files = [file for place in places for file in (place.glob("[!.]*") if place.is_dir() else [place])]
    return sorted(file for file in files if is_table(file.name) and not file.name.startswith("~$"))
