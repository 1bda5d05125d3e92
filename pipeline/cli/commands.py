"""The commands. Each is a thin call into the public function that does its job."""

import json
import signal
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import wsi_pipeline
from wsi_pipeline.cli import listings
from wsi_pipeline.cli.flags import StrictCommand, with_flags
from wsi_pipeline.cli.outcome import with_outcome
from wsi_pipeline.runner.console import table
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.config import given_values, load_settings
from wsi_pipeline.settings.effects import check_command

if TYPE_CHECKING:
    from wsi_pipeline.commands.result import Result

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
command = partial(app.command, cls=StrictCommand)

# The groups of --help.
START = "Start here"
SLIDES_TO_FEATURES = "From slides to features"
KNOW = "Know a cohort before it has labels"
TRAIN = "Train on stored features"
USE = "Use a model"
LOOK = "Look at results"
FOLDER = "Look after the output folder"

SLIDES = Argument(metavar="SLIDES...", help="Files, folders, a quoted glob, or a table with a path column.")
Slides = Annotated[list[str], SLIDES]
MODEL = Option(metavar="FOLDER", help="A saved model, such as wsi-out/runs/deltamil/model, or hf:OWNER/NAME.")
MovedSlides = Annotated[str | None, Option(metavar="FOLDER", help="Where the slides are now, if they have moved.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"wsi-pipeline {metadata.version('wsi-pipeline')}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
    verbose: Annotated[bool, Option("--verbose", hidden=True)] = False,
) -> None:
    """Whole-slide images to cross-validated predictions. Every stage is cached and resumable. For research use."""


@command(rich_help_panel=START)
@with_flags
@with_outcome
def run(
    slides: Slides,
    model: Annotated[Path | None, MODEL] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be computed, and why.")] = False,
    **flags: Any,
) -> "Result":
    """Run every stage that is not cached. With --labels it trains; with --model it predicts."""
    return wsi_pipeline.run(slides, model=model, dry_run=dry_run, **flags)


@command(rich_help_panel=START)
@with_flags
@with_outcome
def demo(**flags: Any) -> "Result":
    """Run everything on generated slides, in wsi-demo/."""
    return wsi_pipeline.demo(**flags)


@command(rich_help_panel=START)
@with_flags
def doctor(
    full: Annotated[bool, Option("--full", help="Also check and time models and readers. Takes minutes.")] = False,
    json_file: Annotated[Path | None, Option(metavar="FILE", help="Write the results here too.")] = None,
    **flags: Any,
) -> None:
    """Check the installation, the device, the weights and the output folder."""
    checks = wsi_pipeline.doctor(full=full, json_file=json_file, **flags)
    rows = [[check.name, "ok" if check.ok else "FAILED", check.detail] for check in checks]
    print(table(["check", "result", ""], rows))
    raise typer.Exit(0 if all(check.ok for check in checks) else 1)


@command(rich_help_panel=SLIDES_TO_FEATURES)
@with_flags
@with_outcome
def segment(slides: Slides, **flags: Any) -> "Result":
    """Find the tissue, and write a contact sheet of the outlines."""
    return wsi_pipeline.segment(slides, **flags)


@command(rich_help_panel=SLIDES_TO_FEATURES)
@with_flags
@with_outcome
def tile(slides: Slides, **flags: Any) -> "Result":
    """Stop after laying the tile grid."""
    return wsi_pipeline.tile(slides, **flags)


@command(rich_help_panel=SLIDES_TO_FEATURES)
@with_flags
@with_outcome
def extract(slides: Slides, **flags: Any) -> "Result":
    """Stop after storing features."""
    return wsi_pipeline.extract(slides, **flags)


@command("import", rich_help_panel=SLIDES_TO_FEATURES)
@with_flags
@with_outcome
def import_features(
    folder: Annotated[Path, Argument(help="The folder of feature files.")],
    name: Annotated[str, Option("--as", metavar="NAME", help="The feature set's name here.")],
    encoder: Annotated[str | None, Option(metavar="NAME", help="What made them, where the files don't say.")] = None,
    tile_microns: Annotated[float | None, Option(metavar="X", help="A tile's side, for STAMP 1's files.")] = None,
    **flags: Any,
) -> "Result":
    """Bring in features from CLAM, TRIDENT, STAMP or Slideflow, or plain .pt bags."""
    return wsi_pipeline.import_features(folder, name, encoder=encoder, tile_microns=tile_microns, **flags)


@command("export", rich_help_panel=SLIDES_TO_FEATURES)
@with_flags
@with_outcome
def export_features(
    folder: Annotated[Path, Argument(help="The folder to write.")],
    format: Annotated[str, Option(metavar="clam|trident|stamp", help="The tool whose layout to write.")],
    **flags: Any,
) -> "Result":
    """Write features in another tool's layout."""
    return wsi_pipeline.export_features(folder, format, **flags)  # type: ignore[arg-type]


@command(rich_help_panel=SLIDES_TO_FEATURES)
def extractors() -> None:
    """List the encoders, with width, licence and access."""
    print(listings.extractors_text())


@command(rich_help_panel=SLIDES_TO_FEATURES)
def download(
    names: Annotated[
        list[str] | None, Argument(metavar="[EXTRACTORS]...", help="The encoders to fetch. Default: resnet50.")
    ] = None,
) -> None:
    """Fetch encoders' weights now, for compute nodes with no network."""
    print("\n".join(map(str, wsi_pipeline.download(names or None))))


@command(rich_help_panel=KNOW)
@with_flags
@with_outcome
def qc(slides: Annotated[list[str] | None, SLIDES] = None, **flags: Any) -> "Result":
    """Find the slides that are blurred, scraps, duplicates or outliers. With no slides, check the stored features."""
    return wsi_pipeline.qc(slides or [], **flags)


@command(rich_help_panel=KNOW)
@with_flags
@with_outcome
def explore(
    patterns: Annotated[int | None, Option(metavar="N", help="How many patterns to find. Default: 12.")] = None,
    slides: MovedSlides = None,
    **flags: Any,
) -> "Result":
    """Cluster the stored tiles into patterns, and show them. With --labels, say what each goes with."""
    return wsi_pipeline.explore(patterns=patterns, slide_folder=slides, **flags)


@command(rich_help_panel=KNOW)
@with_flags
@with_outcome
def select(
    examples: Annotated[
        Path | None, Option(metavar="FOLDER", help="Region files of a few slides. Default: those drawn in the viewer.")
    ] = None,
    examples_classes: Annotated[
        str | None, Option(metavar="A,B", help="The classes of region to select. The others are counter-examples.")
    ] = None,
    slides: MovedSlides = None,
    **flags: Any,
) -> "Result":
    """Find the tiles that are like a few marked regions, and write them as regions for --include or --exclude."""
    return wsi_pipeline.select(examples=examples, examples_classes=examples_classes, slide_folder=slides, **flags)


@command(rich_help_panel=TRAIN)
@with_flags
@with_outcome
def train(**flags: Any) -> "Result":
    """Cross-validate an aggregator on stored features. Needs no slide, encoder or network."""
    return wsi_pipeline.train(**flags)


@command(rich_help_panel=TRAIN)
@with_flags
@with_outcome
def compare(**flags: Any) -> "Result":
    """Compare aggregators, feature sets or finished runs on the same patients, with paired intervals."""
    return wsi_pipeline.compare(**flags)


@command(rich_help_panel=TRAIN)
@with_flags
def runs(
    names: Annotated[list[str] | None, Argument(metavar="[A B]", help="Two runs, to see what differs.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print every column, as JSON.")] = False,
    **flags: Any,
) -> None:
    """List the runs, the best validation score first, or say what differs between two."""
    from wsi_pipeline.cli.run_tables import differences_text, runs_text
    from wsi_pipeline.commands.runs import run_rows

    config = flags.pop("config")
    overrides = flags.pop("settings")
    check_command("runs", given_values(overrides, flags))
    rows = run_rows(load_settings(config, overrides, flags), names or [])
    if as_json:
        print(json.dumps({"differences" if names else "runs": rows}, indent=1))
    else:
        print(differences_text(rows) if names else runs_text(rows))


@command(rich_help_panel=USE)
@with_flags
@with_outcome
def predict(
    model: Annotated[Path, MODEL], slides: Annotated[list[str] | None, SLIDES] = None, **flags: Any
) -> "Result":
    """Apply a saved model to new slides, with the settings it was trained on, or to stored features."""
    return wsi_pipeline.predict(slides or [], model=model, **flags)


@command(rich_help_panel=USE)
@with_flags
@with_outcome
def calibrate(
    model: Annotated[Path, MODEL], slides: Annotated[list[str] | None, SLIDES] = None, **flags: Any
) -> "Result":
    """Refit a saved model's probabilities, sets and threshold on labelled local patients. Its network is unchanged."""
    return wsi_pipeline.calibrate(slides or [], model=model, **flags)


@command(rich_help_panel=USE)
@with_flags
@with_outcome
def embed(
    slides: Annotated[list[str] | None, SLIDES] = None, model: Annotated[Path | None, MODEL] = None, **flags: Any
) -> "Result":
    """Write a vector for each bag: a model's embeddings, or else its mean feature."""
    return wsi_pipeline.embed(slides or [], model=model, **flags)


@command(rich_help_panel=LOOK)
@with_flags
def view(
    port: Annotated[
        int | None, Option(metavar="N", help="The port to listen on. Default: 8642, or a free one.")
    ] = None,
    token: Annotated[bool, Option(help="Ask for the random token that is in the printed address.")] = True,
    slides: MovedSlides = None,
    **flags: Any,
) -> None:
    """Browse the slides, predictions and evidence, and review them."""
    # Stopping is how a viewer ends, and leaves no work undone.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    wsi_pipeline.view(port=port, token=token, slide_folder=slides, **flags)


@command(rich_help_panel=LOOK)
@with_flags
@with_outcome
def explain(
    ids: Annotated[list[str] | None, Argument(metavar="[IDS]...", help="Default: every slide of the run.")] = None,
    annotations: Annotated[
        Path | None, Option(metavar="FOLDER", help="Marked regions, as <id>.geojson or .xml.")
    ] = None,
    retention: Annotated[
        bool | None, Option(help="Predict again from the top, bottom or random tiles. Default: when no ids are given.")
    ] = None,
    slides: MovedSlides = None,
    **flags: Any,
) -> "Result":
    """Write each case's page, its evidence as tables, heatmaps and QuPath files, and test whether attention matters."""
    return wsi_pipeline.explain(ids or [], annotations=annotations, retention=retention, slide_folder=slides, **flags)


@command(rich_help_panel=LOOK)
@with_flags
@with_outcome
def report(**flags: Any) -> "Result":
    """Write a run's report.html again."""
    page = wsi_pipeline.report(**flags)
    print(page)
    return wsi_pipeline.Result(page.parents[2], runs=[page.parent])


@command(rich_help_panel=FOLDER)
@with_flags
def status(
    as_json: Annotated[bool, Option("--json", help="Print every slide, as JSON.")] = False, **flags: Any
) -> None:
    """Show what is done, partial or failed, and why. Safe during a job."""
    states = wsi_pipeline.status(**flags)
    if as_json:
        print(json.dumps({"slides": [asdict(state) for state in states]}, indent=1))
    else:
        out = load_settings(flags.pop("config"), flags.pop("settings"), flags).out
        print(listings.status_text(OutputFolder(out), states))


@command(rich_help_panel=FOLDER)
@with_flags
def settings(**flags: Any) -> None:
    """List every setting with the value it has here, and the recipes."""
    print(listings.settings_text(load_settings(flags.pop("config"), flags.pop("settings"), flags)))


@command(rich_help_panel=FOLDER)
@with_flags
def clean(
    yes: Annotated[bool, Option("--yes", help="Remove what is listed.")] = False,
    **flags: Any,
) -> None:
    """List unfinished and unused work, or the feature set or runs that you name. With --yes, remove it."""
    wsi_pipeline.clean(yes=yes, **flags)


@command(rich_help_panel=FOLDER)
@with_flags
def forget(
    ids: Annotated[list[str] | None, Argument(metavar="IDS...", help="Slides or, with --labels, patients.")] = None,
    yes: Annotated[bool, Option("--yes", help="Remove what is listed.")] = False,
    **flags: Any,
) -> None:
    """List all that holds some slides or patients, and the runs that learnt from them. With --yes, remove it."""
    wsi_pipeline.forget(ids or [], yes=yes, **flags)
