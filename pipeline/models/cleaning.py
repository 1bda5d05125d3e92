"""What `clean` may remove from an output folder. Only files that wsi-pipeline can show it wrote are ever listed."""

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from wsi_pipeline.features.bags import store_stamp
from wsi_pipeline.features.focus import FOCUS_FOLDER
from wsi_pipeline.features.places import EARLIER, slide_place, store_at
from wsi_pipeline.features.records import ExtractedStore, Store, Tiles, Tissue
from wsi_pipeline.features.set_choice import candidates, choose_set
from wsi_pipeline.features.set_record import SET_FILE, read_latest_job
from wsi_pipeline.features.summaries import summary_files
from wsi_pipeline.models.derived import RECORDS
from wsi_pipeline.models.kept_models import KEPT_MODELS
from wsi_pipeline.models.model_folder import MODEL_FILE
from wsi_pipeline.models.run_records import PredictionRecord, RunRecord
from wsi_pipeline.models.runs import Run, all_runs, open_run, run_places
from wsi_pipeline.runner.files import read_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Sealed
from wsi_pipeline.settings.sections import Settings

KEY = "[0-9a-f]" * 12 + "*"
IN_A_STORE = r"(zarr\.json|progress\.json|(features|coords)/(zarr\.json|c\.\d+\.0))|.*\.partial"
IN_A_RUN = (
    r"((model|folds)/)?(fold-\d+\.(safetensors|json|checkpoint)|signatures\.npy|(cohort|slides)\.safetensors|model\.json"
    r"|run\.json|metrics\.json|report\.html|(predictions|history|comparison|survival_curves)\.csv"
    r"|(retention|annotations)\.(csv|png))(\.partial)?|\.derived/[^/]*\.json"
)


class Removable(NamedTuple):
    """Files under one folder that can go, for one reason."""

    folder: Path
    why: str
    files: list[Path]

    def size(self) -> int:
        return sum(file.lstat().st_size for file in self.files)


class _AnyResult(Sealed):
    """The record of any result, read only for its list of files."""

    checksummed = False  # Its checksum also covers the fields of its own kind.


def find_removable(folder: OutputFolder, settings: Settings) -> list[Removable]:
    """Return what --features and --name ask to remove, or else whatever nothing needs."""
    found = list(_named(folder, settings))
    if not found:
        found = [*_unfinished(folder), *_unused_outlines(folder), *_replaced_stores(folder), *_unused_models(folder)]
    return [group for group in found if group.files]


def remove_files(files: list[Path], root: Path) -> None:
    """Remove files, and the folders under `root` that this leaves empty."""
    # Records first: what a kill leaves behind then counts as unfinished, never as done.
    for file in sorted(files, key=lambda file: (file.suffix != ".json", len(file.parts))):
        file.unlink(missing_ok=True)
    parents = {parent for file in files for parent in file.parents if root in parent.parents}
    for parent in sorted(parents, key=lambda parent: -len(parent.parts)):
        with suppress(OSError):  # Something of the user's is still in it.
            parent.rmdir()


def _named(folder: OutputFolder, settings: Settings) -> Iterator[Removable]:
    if settings.features:
        path = folder.feature_set(choose_set(folder, settings.features, settings, to_remove=True).name)
        stores = [*path.glob("*.zarr"), *path.glob("*.zarr.partial"), *path.glob(f"{EARLIER}/*/*")]
        files = [file for store in stores for file in _matching(store, IN_A_STORE)]
        files += _matching(path / FOCUS_FOLDER, r".*\.(json|npy)")
        files += [file for file in summary_files(folder, path.name) if file.exists()]
        yield Removable(path, "named with --features", [*path.glob(SET_FILE), *files])
    if settings.name:
        named = _runs_matching(folder, settings.name)
        for run in named:
            yield Removable(run.path, "named with --name", _files_of(run))
        for run in _members_of_only(folder, named):
            yield Removable(run.path, "a member of a comparison that is named", _files_of(run))


def _runs_matching(folder: OutputFolder, pattern: str) -> list[Run]:
    """Return the run of this very name, or else those that it matches as a shell pattern."""
    names = [place.root.name for place in run_places(folder)]
    matching = [] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
    return [open_run(folder, name) for name in matching or [pattern]]


def _members_of_only(folder: OutputFolder, named: list[Run]) -> list[Run]:
    """Return the runs that the named ones trained and sum up, and that no run which stays sums up."""
    if not any(run.record.member_keys() for run in named):
        return []
    going = {run.path for run in named}
    staying = [run for run in all_runs(folder) if run.path not in going]
    members: list[Run] = []
    while True:  # A member may have members of its own.
        needed = [member for run in staying for member in run.record.member_keys().items()]
        owners = [run for run in (*named, *members) if getattr(run.record, "trained_them", True)]
        freed = [member for run in owners for member in run.record.member_keys().items()]
        found = [run for run in staying if run.is_among(freed) and not run.is_among(needed)]
        if not found:
            return members
        members += found
        staying = [run for run in staying if run not in found]


def _files_of(run: Run) -> list[Path]:
    derived = [read_record(path, _AnyResult) for path in run.path.glob(f"{RECORDS}/*.json")]
    listed = {run.path / name for record in (run.record, *derived) if record for name in record.files}
    return sorted({*_matching(run.path, IN_A_RUN), *listed.intersection(_matching(run.path, ".*"))})


def _unfinished(folder: OutputFolder) -> Iterator[Removable]:
    for path in sorted(folder.root.glob(f"features/*-{KEY}/*.zarr.partial")):
        yield Removable(path, "unfinished features; a rerun would resume them", _matching(path, IN_A_STORE))
    for path in sorted([*folder.root.glob(f"checkpoints/{KEY}"), *folder.runs.glob("*.partial")]):
        why = "unfinished training, trials or members of auto; a rerun would use them"
        yield Removable(path, why, _matching(path, IN_A_RUN))
    for path in sorted(folder.locks.glob("*.partial")):
        yield Removable(path, "half-written files", _matching(path, ".*"))


def _unused_outlines(folder: OutputFolder) -> Iterator[Removable]:
    """Yield the outlines and tiles of settings that neither the latest job nor any feature set has."""
    latest = read_latest_job(folder)
    if latest is None:
        return
    in_use = {latest.keys.tissue, latest.keys.tiles}
    for candidate in candidates(folder).values():
        if isinstance(candidate.example, ExtractedStore):
            in_use.add(candidate.example.tissue_key)
        if candidate.record and candidate.record.keys:
            in_use |= {candidate.record.keys.tissue, candidate.record.keys.tiles}
    for stage, kind in (("tissue", Tissue), ("tiles", Tiles)):
        for path in sorted(folder.root.glob(f"{stage}/{KEY}")):
            if path.name.removesuffix(".regions") in in_use:
                continue
            files = []
            for record in sorted(path.glob("*.json")):
                result = slide_place(path, record.stem).open(kind)
                if result:
                    files += [record, *map(result.place.file, result.record.files)]
            why = "made with earlier settings, and no features use it"
            yield Removable(path, why, [file for file in files if file.exists()])


def _replaced_stores(folder: OutputFolder) -> Iterator[Removable]:
    runs = filter(None, (place.read_record(RunRecord) for place in run_places(folder)))
    used = {(run.features.name, store_stamp(stamp)) for run in runs for stamp in run.stamps.values()}
    for path in sorted(folder.root.glob(f"features/*/{EARLIER}")):
        files = []
        for store in sorted(path.glob("*/*")):
            record = store_at(store).read_record(Store)
            if record and (path.parent.name, record.stamp) not in used:
                files += _matching(store, IN_A_STORE)
        yield Removable(path, "stores that were replaced, and no run uses them", files)


def _unused_models(folder: OutputFolder) -> Iterator[Removable]:
    runs = (place.read_record(RunRecord) for place in run_places(folder))
    used = {run.model for run in runs if isinstance(run, PredictionRecord)}
    for path in sorted(folder.root.glob(f"{KEPT_MODELS}/{KEY}")):
        record = read_record(path / MODEL_FILE, _AnyResult)
        if record and path.name not in used:
            listed = {path / name for name in (MODEL_FILE, *record.files)}
            files = sorted(listed.intersection(_matching(path, ".*")))
            yield Removable(path, "a copy of a model from elsewhere, and no run uses it", files)


def _matching(root: Path, pattern: str) -> list[Path]:
    """Return the files under a folder whose paths from there match. A link to a folder elsewhere has none."""
    files = [] if root.is_symlink() else sorted(root.rglob("*"))
    return [file for file in files if file.is_file() and re.fullmatch(pattern, file.relative_to(root).as_posix())]
