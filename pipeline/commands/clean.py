"""Freeing disk. Only files that the pipeline can show it wrote are ever removed."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Unpack

from wsi_pipeline.features.places import EARLIER, slide_place, store_at
from wsi_pipeline.features.records import Store, Tiles, Tissue
from wsi_pipeline.features.roster import read_roster
from wsi_pipeline.features.set_choice import choose_set
from wsi_pipeline.models.derived import RECORDS
from wsi_pipeline.models.run_records import RunRecord
from wsi_pipeline.models.runs import open_run, run_places
from wsi_pipeline.runner.console import say, size, table
from wsi_pipeline.runner.files import read_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job import running_jobs
from wsi_pipeline.runner.records import Sealed
from wsi_pipeline.settings.config import Config, Overrides, build_settings, given_values, read_configs
from wsi_pipeline.settings.keyword_types import CleanFlags
from wsi_pipeline.settings.keywords import shows_flags
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import UsageError

KEY = "[0-9a-f]" * 12 + "*"
IN_A_STORE = r"(zarr\.json|progress\.json|(features|coords)/(zarr\.json|c\.\d+\.0))|.*\.partial"
IN_A_RUN = (
    r"((model|folds)/)?(fold-\d+\.(safetensors|json|checkpoint)|signatures\.npy|(cohort|slides)\.safetensors|model\.json"
    r"|run\.json|metrics\.json|report\.html|(predictions|comparison|survival_curves)\.csv"
    r"|(retention|annotations)\.(csv|png))(\.partial)?|\.derived/[^/]*\.json"
)
TOP_TILE = r"top-tiles/.*/\d+_x-?\d+_y-?\d+\.jpg"

Group = tuple[Path, str, list[Path]]


class _AnyResult(Sealed):
    checksummed = False  # Its checksum also covers the fields of its own kind.


@shows_flags
def clean(
    *, yes: bool = False, config: Config = None, settings: Overrides = None, **flags: Unpack[CleanFlags]
) -> list[Path]:
    """List the files that can go and, with `yes`, remove them. Features and runs go only when a flag names them."""
    # A config file's `features` and `name` are there for training, and must not choose what is deleted.
    configured = {name: value for name, value in read_configs(config).items() if name == "out"}
    chosen = build_settings(configured, given_values(settings, flags))
    folder = OutputFolder(chosen.out)
    folder.require()
    folder.prepare()
    with folder.lock("notes"):  # No job can start while this is held.
        if running := running_jobs(folder):
            raise UsageError(f"A job is running in {folder.root}, on {running[0].host}. Clean when it has ended.")
        named = [*_named(folder, chosen)]
        groups = [group for group in named or [*_unfinished(folder), *_unused(folder), *_replaced(folder)] if group[2]]
        sizes = [sum(file.lstat().st_size for file in files) for _, _, files in groups]
        rows = [[path, size(total), why] for (path, why, _), total in zip(groups, sizes, strict=True)]
        print(table(["path", "size", "why"], rows) if rows else "Nothing to clean.")
        files = [file for _, _, group in groups for file in group]
        if yes:
            _remove(files, folder.root)
    if files:
        say(f"Removed {size(sum(sizes))}." if yes else f"Nothing was removed. Add --yes to free {size(sum(sizes))}.")
    return files


def _named(folder: OutputFolder, settings: Settings) -> Iterator[Group]:
    if settings.features:
        path = folder.feature_set(choose_set(folder, settings.features, settings))
        stores = [*path.glob("*.zarr"), *path.glob("*.zarr.partial"), *path.glob(f"{EARLIER}/*/*")]
        yield path, "named with --features", [file for store in stores for file in _matching(store, IN_A_STORE)]
    if settings.name:
        run = open_run(folder, settings.name)
        derived = [read_record(path, _AnyResult) for path in run.path.glob(f"{RECORDS}/*.json")]
        listed = {run.path / name for record in (run.record, *derived) if record for name in record.files}
        # Format 1 listed no maps.
        maps = [*_matching(run.path, r"attention/[^/]*\.(csv|png|geojson)"), *_matching(run.path, TOP_TILE)]
        listed |= {file for file in maps if {file.stem, file.parent.name} & run.record.stamps.keys()}
        files = sorted({*_matching(run.path, IN_A_RUN), *listed.intersection(_matching(run.path, ".*"))})
        yield run.path, "named with --name", files


def _unfinished(folder: OutputFolder) -> Iterator[Group]:
    for path in sorted(folder.root.glob(f"features/*-{KEY}/*.zarr.partial")):
        yield path, "unfinished features; a rerun would resume them", _matching(path, IN_A_STORE)
    for path in sorted([*folder.root.glob(f"checkpoints/{KEY}"), *folder.runs.glob("*.partial")]):
        yield path, "unfinished training, trials or members of auto; a rerun would use them", _matching(path, IN_A_RUN)
    for path in sorted(folder.locks.glob("*.partial")):
        yield path, "half-written files", _matching(path, ".*")
    for stage, suffixes in (("tissue", "json|geojson|jpg"), ("tiles", "json|npy")):  # as format 1 left them
        for path in sorted(folder.root.glob(f"{stage}/{KEY}")):
            yield path, "half-written files", _matching(path, rf"[^/]*\.({suffixes})\.partial")


def _unused(folder: OutputFolder) -> Iterator[Group]:
    """Outlines and tile grids that neither the latest job nor any stored features rest on."""
    plans = [each.plan for each in read_roster(folder).enrolments]
    kept = plans[-1:] + [plan for plan in plans if any(folder.feature_set(name).exists() for name in plan.feature_sets)]
    for stage, kind in (("tissue", Tissue), ("tiles", Tiles)):
        dropped = {getattr(plan, f"{stage}_key") for plan in plans} - {getattr(plan, f"{stage}_key") for plan in kept}
        for path in sorted(folder.root / stage / key for key in dropped):
            found = filter(None, (slide_place(path, record.stem).open(kind) for record in path.glob("*.json")))
            files = [each.place.file(name) for each in found for name in (each.place.record, *each.record.files)]
            yield path, "made with earlier settings, and no features use it", [file for file in files if file.exists()]


def _replaced(folder: OutputFolder) -> Iterator[Group]:
    runs = filter(None, (place.read_record(RunRecord) for place in run_places(folder)))
    used = {(run.features.name, stamp) for run in runs for stamp in run.stamps.values()}
    for path in sorted(folder.root.glob(f"features/*/{EARLIER}")):
        stores = filter(None, (store_at(each).open(Store) for each in sorted(path.glob("*/*"))))
        unused = [each.place.root for each in stores if (path.parent.name, each.record.stamp) not in used]
        why = "features of slides that were replaced, and no run uses them"
        yield path, why, [file for store in unused for file in _matching(store, IN_A_STORE)]


def _matching(root: Path, pattern: str) -> list[Path]:
    files = [] if root.is_symlink() else sorted(root.rglob("*"))
    return [file for file in files if file.is_file() and re.fullmatch(pattern, file.relative_to(root).as_posix())]


def _remove(files: list[Path], root: Path) -> None:
    # Records first: what a kill leaves behind then counts as unfinished, never as done.
    for file in sorted(files, key=lambda file: (file.suffix != ".json", len(file.parts))):
        file.unlink(missing_ok=True)
    emptied = {parent for file in files for parent in file.parents if root in parent.parents}
    for parent in sorted(emptied, key=lambda parent: -len(parent.parts)):
        with suppress(OSError):  # Something of the user's is still in it.
            parent.rmdir()
