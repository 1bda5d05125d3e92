"""How a command that makes something ends: what it prints for a script, and its exit status."""

import inspect
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wsi_pipeline.runner.console import quietly

if TYPE_CHECKING:
    from wsi_pipeline.commands.result import Result

GROUP = "Workflow"
JSON = typer.Option(
    "--json", help="Print one JSON object, with features, runs, metrics and failed.", rich_help_panel=GROUP
)
QUIET = typer.Option("--quiet", help="Of the messages, show only warnings and errors.", rich_help_panel=GROUP)
MAX_FAILED = typer.Option(
    min=0, metavar="N", help="Exit with status 0 if at most this many slides fail.", rich_help_panel=GROUP
)
WITH_NO_SLIDES = ("train", "compare", "explore", "select", "report")
NOTHING_WITHOUT_A_SLIDE = ("run", "predict", "calibrate", "embed", "demo")


def with_outcome(command: Callable[..., "Result"]) -> Callable[..., None]:
    """Give a command --json, --quiet and --max-failed, and exit with the status that its result calls for."""

    @wraps(command)
    def called(*, as_json: bool, quiet: bool, max_failed: int = 0, **values: Any) -> None:
        # Tables are for people, and must not get into the JSON.
        with quietly(quiet), redirect_stdout(sys.stderr) if as_json else nullcontext():
            result = command(**values)
        if as_json:
            print(json.dumps(_as_json(result), indent=1))
        failed = len(result.failed)
        made_nothing = command.__name__ in NOTHING_WITHOUT_A_SLIDE and 0 < failed == len(result.slides)
        raise typer.Exit(1 if failed > max_failed or made_nothing else 0)

    keyword = inspect.Parameter.KEYWORD_ONLY
    added = [
        inspect.Parameter("as_json", keyword, default=False, annotation=Annotated[bool, JSON]),
        inspect.Parameter("quiet", keyword, default=False, annotation=Annotated[bool, QUIET]),
    ]
    if command.__name__ not in WITH_NO_SLIDES:
        added.append(inspect.Parameter("max_failed", keyword, default=0, annotation=Annotated[int, MAX_FAILED]))
    *own, flags = inspect.signature(command).parameters.values()
    called.__signature__ = inspect.Signature([*own, *added, flags])  # type: ignore[attr-defined]
    return called


def _as_json(result: "Result") -> dict[str, Any]:
    return {
        "features": [str(path) for path in result.features],
        "runs": [str(path) for path in result.runs],
        "metrics": result.metrics,
        "failed": result.failed,
        "counts": {kind: counts._asdict() for kind, counts in result.counts.items()},
    }
