"""Folds of a cohort, checked before any training starts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from wsi_pipeline.stages.cohort.identifiers import natural_order
from wsi_pipeline.stages.cohort.patients import merge_groups
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.cohort.settings import LabelSettings, SplitSettings
from wsi_pipeline.stages.cohort.splits.files import read_splits
from wsi_pipeline.stages.cohort.splits.folders import PART_NAMES
from wsi_pipeline.stages.cohort.splits.own_file import kept_splits, own_table
from wsi_pipeline.stages.cohort.splits.stratify import Queue, draw_folds, draw_validation, lasting_queue
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.task import Task


class Drawing(NamedTuple):
    """A way to draw: what gives each sample its fold, and what queues the patients for a validation set."""

    folds: Callable[[Task, Sequence[Sample], Sequence[str], int, int], np.ndarray]
    queue: Callable[[int, str], Queue]


LASTING = Drawing(draw_folds, lasting_queue)


def make_splits(
    task: Task,
    cohort: Cohort,
    settings: SplitSettings,
    seed: int,
    labels: LabelSettings | None = None,
    drawing: Drawing = LASTING,
) -> tuple[list[Split], list[str]]:
    """Return the folds and the warnings about them, refusing a cohort or a split that cannot give honest scores.

    `seed` is the training's, which counts unless the settings have one of their own.
    """
    seed = seed if settings.split_seed is None else settings.split_seed
    if settings.file and settings.fold_column:
        raise UsageError("--splits and --fold-column both set the folds. Give one of them.")
    task.outcome.check_cohort(cohort)
    warnings: list[str] = []
    if settings.file and (table := own_table(settings.file)):
        source = str(table.path)
        splits = kept_splits(table, task, cohort, _undivided_groups(cohort), settings.validation_share, seed, warnings)
    elif settings.file:
        source = str(settings.file)
        splits = read_splits(settings.file, cohort.samples, labels or LabelSettings(), warnings)
    elif settings.fold_column:
        source = f"Column '{settings.fold_column}'"
        splits = _from_column(cohort, source)
    else:
        source = f"--folds {settings.folds}"
        splits = _drawn(task, cohort, settings.folds, seed, drawing)

    _check_patients_apart(cohort, splits, source, settings.allow_patient_overlap, warnings)
    _check_sites_apart(cohort, splits, source)
    for split in splits:
        _check_fold(task, cohort, split, source, warnings)
    splits = [_with_validation(task, cohort, split, settings.validation_share, seed, drawing) for split in splits]
    bare = [split.name for split in splits if not split.validation]
    if settings.validation_share and bare:
        warnings.append(f"Too few patients for a validation set, so no early stopping, in fold {listing(bare)}.")
    return splits, warnings


def check_own_part(task: Task, cohort: Cohort, splits: Sequence[Split]) -> list[str]:
    """Refuse one target's part of folds that were drawn for several, or return the warnings about it."""
    warnings: list[str] = []
    for split in splits:
        _check_fold(task, cohort, split, "--joint", warnings)
    if bare := [split.name for split in splits if not split.validation]:
        warnings.append(f"No validation patient has this target in fold {listing(bare)}.")
    return warnings


def _drawn(task: Task, cohort: Cohort, folds: int, seed: int, drawing: Drawing) -> list[Split]:
    unit = "site" if any(sample.site for sample in cohort.samples) else "patient"
    groups = _undivided_groups(cohort)
    if len(set(groups)) < folds:
        remedy = "Lower --folds" + (", or leave out --site-column." if unit == "site" else ", or add patients.")
        raise UsageError(f"{folds} folds need at least {folds} {unit}s, and there are {len(set(groups))}. {remedy}")

    task.outcome.check_groups(cohort, groups, unit)
    fold_of = drawing.folds(task, cohort.samples, groups, folds, seed)
    return [_holding_out(str(fold), fold_of == fold) for fold in range(folds)]


def _undivided_groups(cohort: Cohort) -> list[str]:
    """Name the group that each sample shares a fold with: its site or else its patient, and any tied to them."""
    sites_of = defaultdict(set)
    for sample in cohort.samples:
        if sample.site:
            sites_of[sample.unit].add(sample.site)
    joined = merge_groups([sites for sites in sites_of.values() if len(sites) > 1])
    return [joined.get(sample.site, sample.site) if sample.site else sample.unit for sample in cohort.samples]


def _from_column(cohort: Cohort, source: str) -> list[Split]:
    names = sorted({sample.fold for sample in cohort.samples if sample.fold is not None}, key=natural_order)
    if len(names) < 2:
        raise UsageError(f"{source} puts every labelled slide in one fold. --fold-column needs at least two.")
    if not any(PART_NAMES.get(name.casefold()) == "train" for name in names):
        fold_of = np.array([sample.fold for sample in cohort.samples])
        return [_holding_out(name, fold_of == name) for name in names]

    # Reading train and test as two folds would train on the test set.
    if not all(name.casefold() in PART_NAMES for name in names):
        raise UsageError(f"{source} holds {listing(names)}. --fold-column takes either folds, or train, val and test.")
    parts = np.array([PART_NAMES[str(sample.fold).casefold()] for sample in cohort.samples])
    train, validation, test = (_indices(parts == part) for part in ("train", "validation", "test"))
    return [Split("test", train, validation, test) if test else Split("val", train, (), validation)]


def _indices(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(np.flatnonzero(mask).tolist())


def _holding_out(name: str, tested: np.ndarray) -> Split:
    return Split(name, _indices(~tested), (), _indices(tested))


def _with_validation(task: Task, cohort: Cohort, split: Split, share: float, seed: int, drawing: Drawing) -> Split:
    if split.validation:
        return split
    training = [cohort.samples[index] for index in split.train]
    chosen = draw_validation(task, training, share, drawing.queue(seed, f"validation {split.name}"))
    indices = np.array(split.train)
    return replace(split, train=tuple(indices[~chosen].tolist()), validation=tuple(indices[chosen].tolist()))


def shared_patients(cohort: Cohort, splits: Sequence[Split]) -> dict[str, set[str]]:
    """Return the patients who are in two parts of a fold, themselves or by a duplicate slide, by those two parts."""
    shared: dict[str, set[str]] = defaultdict(set)
    for split in splits:
        parts = {"training": split.train, "validation": split.validation, "test": split.test}
        units = {name: {cohort.samples[index].unit for index in part} for name, part in parts.items()}
        for one, other in combinations(units, 2):
            if both := units[one] & units[other]:
                shared[f"{one} and {other}"] |= both
    return shared


def _check_patients_apart(cohort: Cohort, splits: list[Split], source: str, allow: bool, warnings: list[str]) -> None:
    shared = shared_patients(cohort, splits)
    if not shared:
        return
    found = "; and ".join(
        f"{len(who)} patients in both {sides}: {listing(sorted(who))}" for sides, who in shared.items()
    )
    if any(sample.tied_to in who for who in shared.values() for sample in cohort.samples):
        found += " (patients whose slides are duplicates count as one)"
    if not allow:
        raise UsageError(
            f"{source} puts {found}. Scores would be too high. "
            "Correct the split, let --folds draw one, or accept this with --allow-patient-overlap."
        )
    warnings.append(f"{source} puts {found}. Scores will be too high.")


def _check_sites_apart(cohort: Cohort, splits: list[Split], source: str) -> None:
    for split in splits:
        seen = {cohort.samples[index].site for index in split.train + split.validation}
        if shared := sorted(site for site in seen & {cohort.samples[index].site for index in split.test} if site):
            raise UsageError(
                f"{source}: fold {split.name} trains and tests on the sites {listing(shared)}. "
                "Correct the split, let --folds draw one, or leave out --site-column."
            )


def _check_fold(task: Task, cohort: Cohort, split: Split, source: str, warnings: list[str]) -> None:
    train, test = ([cohort.samples[index] for index in part] for part in (split.train, split.test))
    where = f"{source}: fold {split.name}"
    if not train or not test:
        raise UsageError(f"{where} has no labelled slide to {'test' if train else 'train'} on. Correct the split.")
    warnings += task.outcome.check_fold(cohort, train, test, where)
