"""Steps, and the one way in which any of them is found, made and committed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar, TypeVarTuple, cast

from wsi_pipeline.runner.console import say
from wsi_pipeline.runner.files import PARTIAL, Busy, locked, remove
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.stored import Place, R, Stored, seal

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
    """Return the step's result if it lies in its place. Nothing is locked, and no result changes."""
    return _first_sound(step, [step.place], thorough)


def find_anywhere(step: Step[R]) -> Stored[R] | None:
    """Return the result that `ensure` would reuse."""
    return _first_sound(step, [step.place], True) or _first_sound(step, step.copies(), True)


def ensure(step: Fillable[R, *Inputs], *inputs: *Inputs, wait: bool = True) -> Stored[R]:
    """Return the step's result, checked in full, and make it first if need be."""
    return ensure_all([cast(Step[R], step)], lambda todo: [step.fill(todo[0][1], *inputs)], wait)[0]


def ensure_all(
    steps: Sequence[AnyStep], fill: Callable[[list[tuple[AnyStep, Path]]], Sequence[Any]], wait: bool = True
) -> list[Stored[Any]]:
    """Make those of the steps that are not done in one go. Without `wait`, raise Busy if another job is at one."""
    with ExitStack() as stack:
        for subject in sorted({step.subject for step in steps}):
            stack.enter_context(steps[0].folder.lock(*subject, wait=wait))
        results = [_reused(step) for step in steps]
        todo = [
            (step, step.resumable or _workplace(step, stack))
            for step, result in zip(steps, results, strict=True)
            if not result
        ]
        made = []
        for (step, partial), record in zip(todo, fill(todo) if todo else (), strict=True):
            for leftover in [*partial.rglob(f"*{PARTIAL}"), partial / PROGRESS] if step.resumable else ():
                remove(leftover)
            sealed = seal(partial, step.place.record, record)
            made.append(Stored(_commit(step, partial, sealed.files), sealed, fresh=True))
        return [result or made.pop(0) for result in results]


def adopt(step: Step[R], wait: bool = True) -> Stored[R] | None:
    """Do what `ensure` does, short of computing."""
    with step.folder.lock(*step.subject, wait=wait):
        return _reused(step)


def withdraw(step: Step[R], wait: bool = True, its_own_too: bool = False) -> None:
    """Clear the step's place of any result but its own, so that an outdated one cannot be taken for it."""
    with step.folder.lock(*step.subject, wait=wait), _moving(step):
        if its_own_too or (record := step.place.read_record(step.kind)) is None or not step.accepts(record):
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
    with _moving(step) if step.reuse == "move" else nullcontext():
        found = find_anywhere(step)
        if not found or step.reuse == "read" or found.place == step.place:
            return found
        if step.reuse == "move":
            _vacate(step)
            found.place.root.rename(step.place.root)
            return replace(found, place=step.place)
    with ExitStack() as stack:
        found.copy_to(partial := _workplace(step, stack), link=True)
        return replace(found, place=_commit(step, partial, found.record.files))


def _workplace(step: Step[R], stack: ExitStack) -> Path:
    remove(partial := step.folder.workplace(*step.subject))
    partial.mkdir()
    stack.callback(remove, partial)
    return partial


def _moving(step: Step[R]) -> AbstractContextManager[None]:
    return step.folder.lock("runs") if step.in_runs else nullcontext()


def _commit(step: Step[R], partial: Path, files: Iterable[str]) -> Place:
    with _moving(step):
        _vacate(step)
        place = step.place
        moves = [(partial / name, place.file(name)) for name in (*files, place.record)]
        for source, target in [(partial, place.root)] if place.alone else moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
        return place


def _vacate(step: Step[R]) -> None:
    place = step.place
    other: R | None = place.read_record(step.kind)
    if place.alone and place.root.exists() and (first := step.aside(other)):
        names = (first.with_name(f"{first.name}-{number}") if number > 1 else first for number in count(1))
        first.parent.mkdir(parents=True, exist_ok=True)
        kept = place.root.rename(next(name for name in names if not name.exists()))
        if step.in_runs:
            say(f"The earlier run called {place.root.name} is kept as {kept.name}.")
        return
    place.file(place.record).unlink(missing_ok=True)  # First, so that half of a result is no result.
    for path in [place.root] if place.alone else map(place.file, other.files if other else ()):
        remove(path)
