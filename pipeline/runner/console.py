"""Messages and progress, on stderr. What users wrote is shown as text, never as markup or escape codes."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from wsi_pipeline.runner.job_records import JobProgress
from wsi_pipeline.stages.slides.remote.redaction import without_secrets

PLAIN_INTERVAL = 30.0  # seconds between lines of progress in a log
PROBLEM_STYLES = ("yellow", "red")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

progress_listener: ContextVar[Callable[[str, JobProgress], None] | None] = ContextVar("listener", default=None)
"""The open job sets this, and is then told each display's title and counts whenever they change."""
given_warnings: ContextVar[set[str]] = ContextVar("warnings")
"""The open job sets this, so that a warning which several of its stages have is shown once."""
_only_problems = threading.Event()  # Shared by all threads, since dask passes on workers' messages in its own.


@contextmanager
def quietly(quiet: bool) -> Iterator[None]:
    """With `quiet`, show only warnings and errors inside the block."""
    if quiet:
        _only_problems.set()
    try:
        yield
    finally:
        _only_problems.clear()


@cache
def _console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise drive the terminal."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str, style: str | None = None) -> None:
    if style in PROBLEM_STYLES or not _only_problems.is_set():
        _console().print(printable(without_secrets(message)), style=style)


def warn(message: str) -> None:
    given = given_warnings.get(set())
    if message not in given:
        given.add(message)
        say(f"Warning: {message}", "yellow")


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Return aligned columns that stay whole in a log file."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def shown(path: Path) -> str:
    """Return a path for a message: relative if it lies under the current folder."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    """Return a number of bytes for a message."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


class ProgressDisplay:
    """A bar for the job and one for each running task on a terminal; plain lines in a log.

    Args:
        title: what is counted, such as "Slides".
        total: the number of tasks, each of which ends with a call of `finish`.
        quiet: for tasks that take a moment each. A log then gets a line now and then, instead of one a task.
        cached: how many more needed no work. They count in the job's record, and not in the bar.
    """

    def __init__(self, title: str, total: int, quiet: bool = False, cached: int = 0) -> None:
        self._title = title
        self._total = total
        self._quiet = quiet
        self._cached = cached
        self._done = 0
        self._failed = 0
        self._began = self._printed = time.monotonic()
        self._live = sys.stderr.isatty() and not _only_problems.is_set()
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[note]}"),
            console=_console(),
            transient=True,
            disable=not self._live,
        )
        self._job = self._bars.add_task(title, total=total, note="")
        self._tasks: dict[str, TaskID] = {}
        self._tell_the_job()

    def __enter__(self) -> Self:
        if self._live:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bars.stop()

    def event(self, event: dict[str, Any]) -> None:
        """Show what a worker reports: a message, a warning, or how far its task is."""
        if "warning" in event:
            warn(event["warning"])
        elif "message" in event:
            say(event["message"])
        elif self._live:
            name = event["task"]
            if name not in self._tasks:
                self._tasks[name] = self._bars.add_task(printable(name)[-50:], note="")
            self._bars.update(self._tasks[name], completed=event["done"], total=event["total"], note=event["note"])
        elif time.monotonic() - self._printed >= PLAIN_INTERVAL:
            self._printed = time.monotonic()
            say(f"  {event['task']}: {event['note']}")

    def finish(self, name: str, outcome: str, failed: bool = False) -> None:
        """Count a task as ended, with a few words on its `outcome`."""
        self._done += 1
        if failed:
            self._failed += 1
        self._tell_the_job()
        left = (time.monotonic() - self._began) / self._done * (self._total - self._done)
        estimate = f", about {duration(left)} left" if self._done < self._total else ""
        if name in self._tasks:
            self._bars.remove_task(self._tasks.pop(name))
        self._bars.update(self._job, completed=self._done, note=f"{self._done}/{self._total}{estimate}")
        due = not self._quiet or time.monotonic() - self._printed >= PLAIN_INTERVAL
        if failed or (due and not self._live):
            self._printed = time.monotonic()
            say(f"[{self._done}/{self._total}{estimate}] {name}: {outcome}", "red" if failed else None)

    def _tell_the_job(self) -> None:
        if listener := progress_listener.get():
            total = self._total + self._cached
            listener(self._title, JobProgress(total=total, done=self._done + self._cached, failed=self._failed))
