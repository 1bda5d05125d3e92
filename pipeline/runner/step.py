"""Steps, and the one way in which any of them is found, made and committed.

A step is a result's key and place, and a function that fills a temporary folder. `ensure` takes the step's lock and
returns the result if a sound one is there. Otherwise it fills the temporary folder, lists the files in the record, and
commits: it clears the place and moves the files in, the record last. A kill therefore leaves a whole result or none.
"""

import filecmp
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar, TypeVarTuple, cast

from wsi_pipeline.runner.console import say, shown, warn
from wsi_pipeline.runner.files import PARTIAL, Busy, locked, remove
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.stored import Place, R, Stored, seal
from wsi_pipeline.stages.common.errors import listing

EDITED = "edited"
"""The folder, beside a result, that takes the user's versions of files which the result replaces."""
EDITABLE = (".csv", ".geojson", ".html", ".jpg", ".pdf", ".png", ".svg", ".txt")
PROGRESS = "progress.json"
AnyStep = TypeVar("AnyStep", bound="Step[Any]")
Inputs = TypeVarTuple("Inputs")


@dataclass(frozen=True)
class Step(ABC, Generic[R]):
    """One result: where it belongs, which record answers for it, and how to make it (see `Fillable`)."""

    folder: OutputFolder

    kind: ClassVar[type]
    """The class of its record."""
    reuse: ClassVar[Literal["link", "move", "read"]] = "link"
    """Whether one of its `copies` is linked into its place, moved there, or read where it lies."""
    in_runs: ClassVar[bool] = False
    """Runs are renamed, so whatever lies in one is committed under a lock that they all share."""

    @property
    @abstractmethod
    def place(self) -> Place: ...

    @property
    @abstractmethod
    def subject(self) -> tuple[str, ...]:
        """The name of its lock."""

    @abstractmethod
    def accepts(self, record: R) -> bool:
        """Tell whether a record has this step's key."""

    @property
    def resumable(self) -> Path | None:
        """A temporary folder that outlives a failed attempt, in which `PROGRESS` vouches for the work so far."""
        return None

    def copies(self) -> Iterable[Place]:
        """Return other places where the same result may lie."""
        return ()

    def aside(self, other: R | None) -> Path | None:
        """Return where to keep another result that holds this place alone, or None to let it go."""
        return None


class Fillable(Protocol[R, *Inputs]):
    """A `Step` with a `fill` method. Each has inputs of its own, which `ensure` passes on and mypy checks."""

    def accepts(self, record: R) -> bool: ...

    def fill(self, partial: Path, /, *inputs: *Inputs) -> R:
        """Write the result's files into the temporary folder `partial`, and return its record."""


def find(step: Step[R], thorough: bool = False) -> Stored[R] | None:
    """Return the step's result if it lies in its place. Nothing is locked, and no result changes.

    With `thorough`, every file is read and checked, and not only its size and date.
    """
    return _first_sound(step, [step.place], thorough)


def find_anywhere(step: Step[R]) -> Stored[R] | None:
    """Return the result that `ensure` would reuse."""
    return find(step, thorough=True) or _first_sound(step, step.copies(), thorough=True)


def ensure(step: Fillable[R, *Inputs], *inputs: *Inputs, wait: bool = True) -> Stored[R]:
    """Return the step's result, checked in full, and make it first if need be.

    Args:
        step: the step.
        inputs: what its `fill` takes after the temporary folder.
        wait: whether to wait for another job that is at this step, or to raise `Busy`.
    """

    def fill(todo: list[tuple[Step[R], Path]]) -> list[R]:
        return [step.fill(partial, *inputs) for _, partial in todo]

    (result,) = ensure_all([cast(Step[R], step)], fill, wait)
    return result


def ensure_all(
    steps: Sequence[AnyStep], fill: Callable[[list[tuple[AnyStep, Path]]], Sequence[Any]], wait: bool = True
) -> list[Stored[Any]]:
    """Return each step's result, and make those that are missing in one go.

    Args:
        steps: steps that share some work, such as reading a slide for several encoders.
        fill: takes the steps that are not done, each with its temporary folder, and returns their records.
        wait: whether to wait for another job that is at one of them, or to raise `Busy`.
    """
    with ExitStack() as stack:
        for subject in sorted({step.subject for step in steps}):  # One order for all jobs, or two could deadlock.
            stack.enter_context(steps[0].folder.lock(*subject, wait=wait))
        reused = [_reused(step) for step in steps]
        missing = [step for step, result in zip(steps, reused, strict=True) if not result]
        todo = [(step, step.resumable or _workplace(step, stack)) for step in missing]
        records = fill(todo) if todo else []
        made = [_finish(step, partial, record) for (step, partial), record in zip(todo, records, strict=True)]
        return [result or made.pop(0) for result in reused]


def adopt(step: Step[R], wait: bool = True) -> Stored[R] | None:
    """Do what `ensure` does, short of computing."""
    with step.folder.lock(*step.subject, wait=wait):
        return _reused(step)


def withdraw(step: Step[R], wait: bool = True, its_own_too: bool = False) -> None:
    """Clear the step's place of any result but its own, so that an outdated one cannot be taken for it."""
    with step.folder.lock(*step.subject, wait=wait), _moving(step):
        record = step.place.read_record(step.kind)
        if its_own_too or record is None or not step.accepts(record):
            _vacate(step)


def sweep(folder: OutputFolder) -> None:
    """Remove the temporary folders that killed jobs left."""
    for path in folder.locks.glob(f"*{PARTIAL}"):
        with suppress(Busy), locked(path.with_suffix(""), wait=False):
            remove(path)


def _first_sound(step: Step[R], places: Iterable[Place], thorough: bool) -> Stored[R] | None:
    for place in places:
        stored: Stored[R] | None = place.open(step.kind)
        if stored and step.accepts(stored.record) and stored.is_sound(thorough):
            return stored
    return None


def _reused(step: Step[R]) -> Stored[R] | None:
    """Return an existing result, brought to the step's place as its `reuse` says."""
    with _moving(step) if step.reuse == "move" else nullcontext():
        found = find_anywhere(step)
        if not found or step.reuse == "read" or found.place == step.place:
            return found
        if step.reuse == "move":
            _move_folder_in(step, found.place.root)
            return replace(found, place=step.place)
    with ExitStack() as stack:
        partial = _workplace(step, stack)
        found.copy_to(partial, link=True)
        return replace(found, place=_commit(step, partial, found.record.files))


def _workplace(step: Step[R], stack: ExitStack) -> Path:
    """Return an empty temporary folder, which is removed when the stack closes."""
    partial = step.folder.workplace(*step.subject)
    remove(partial)
    partial.mkdir()
    stack.callback(remove, partial)
    return partial


def _moving(step: Step[R]) -> AbstractContextManager[None]:
    return step.folder.lock("runs") if step.in_runs else nullcontext()


def _finish(step: Step[R], partial: Path, record: R) -> Stored[R]:
    if step.resumable:
        for leftover in [*partial.rglob(f"*{PARTIAL}"), partial / PROGRESS]:
            remove(leftover)
    sealed = seal(partial, step.place.record, record)
    return Stored(_commit(step, partial, sealed.files), sealed, fresh=True)


def _commit(step: Step[R], partial: Path, files: Iterable[str]) -> Place:
    with _moving(step):
        place = step.place
        if place.alone:
            _move_folder_in(step, partial)
            return place
        _vacate(step)
        if step.in_runs:  # No record lists what is still in the way, so it may be the user's.
            _keep_edited(place, [name for name in files if _would_change(place.file(name), partial / name)])
        for name in (*files, place.record):
            place.file(name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).replace(place.file(name))
        return place


def _move_folder_in(step: Step[R], source: Path) -> None:
    """Put a result that has a folder to itself in its place."""
    place = step.place
    entries = sorted((path.name for path in source.iterdir()), key=lambda name: name == place.record)
    if step.in_runs and place.root.is_dir() and not any(place.file(name).exists() for name in entries):
        # It holds no run. A workflow manager makes the folder before the job, and may put its log there.
        for name in entries:
            (source / name).rename(place.file(name))
        source.rmdir()
        return
    _vacate(step)
    place.root.parent.mkdir(parents=True, exist_ok=True)
    source.rename(place.root)


def _vacate(step: Step[R]) -> None:
    """Clear the step's place: set the result there aside if the step says where, or else remove it."""
    place = step.place
    other: R | None = place.read_record(step.kind)
    aside = step.aside(other) if place.alone and place.root.exists() else None
    if aside:
        kept = _rename_to_free_name(place.root, aside.parent, aside.name)
        if step.in_runs:
            say(f"The earlier run called {place.root.name} is kept as {kept.name}.")
        return
    if other and not place.alone:
        editable = [name for name in other.files if _is_editable(place.file(name))]
        _keep_edited(place, [name for name in editable if not other.vouches_for(name, place.file(name).read_bytes())])
    place.file(place.record).unlink(missing_ok=True)  # First, so that half of a result is no result.
    if place.alone:
        remove(place.root)
    elif other:
        for name in other.files:
            remove(place.file(name))


def _is_editable(path: Path) -> bool:
    return path.suffix in EDITABLE and path.is_file()


def _would_change(path: Path, replacement: Path) -> bool:
    return _is_editable(path) and not filecmp.cmp(path, replacement, shallow=False)


def _keep_edited(place: Place, names: list[str]) -> None:
    """Move these files of a result to the `EDITED` folder, and say so."""
    kept = []
    for path in map(place.file, names):
        folder = place.root / EDITED / path.parent.relative_to(place.root)
        kept.append(shown(_rename_to_free_name(path, folder, path.stem, path.suffix)))
    if kept:
        warn(f"Files that may have been edited are being replaced. Their contents are kept as {listing(kept)}.")


def _rename_to_free_name(path: Path, folder: Path, stem: str, suffix: str = "") -> Path:
    """Move a path into a folder as STEM, or STEM-2 and so on if that is taken."""
    folder.mkdir(parents=True, exist_ok=True)
    stems = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    targets = (folder / f"{name}{suffix}" for name in stems)
    return path.rename(next(target for target in targets if not target.exists()))
