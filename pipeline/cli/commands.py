"""The commands. Each is a thin call into the public function that does its job."""

import json
import signal
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import wsi_pipeline
from wsi_pipeline.cli import listings
from wsi_pipeline.cli.flags import with_flags
from wsi_pipeline.runner.console import table
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.config import load_settings

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

SLIDES = Argument(metavar="SLIDES...", help="Files, folders, a quoted glob, or a table with a path column.")
Slides = Annotated[list[str], SLIDES]
MODEL = Option(metavar="FOLDER", help="A saved model, such as wsi-out/runs/deltamil/model.")
StoredExtractor = Annotated[str | None, Option(metavar="NAME", help="Use this encoder's stored features.")]
MovedSlides = Annotated[str | None, Option(metavar="FOLDER", help="Where the slides are now, if they have moved.")]
TRAINING = ("Labels", "Training", "Run", "Confidence", "Jobs")


def _exit_with(result: "wsi_pipeline.Result") -> None:
    raise typer.Exit(1 if result.failed else 0)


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


@app.command()
@with_flags("Slides", "Features", *TRAINING)
def run(
    slides: Slides,
    model: Annotated[Path | None, MODEL] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be computed, and why.")] = False,
    **flags: Any,
) -> None:
    """Run every stage that is not cached. With --labels it trains; with --model it predicts."""
    _exit_with(wsi_pipeline.run(slides, model=model, dry_run=dry_run, **flags))


@app.command()
@with_flags("Slides", "Jobs")
def segment(slides: Slides, **flags: Any) -> None:
    """Find the tissue, and write a contact sheet of the outlines."""
    _exit_with(wsi_pipeline.segment(slides, **flags))


@app.command()
@with_flags("Slides", "Jobs")
def tile(slides: Slides, **flags: Any) -> None:
    """Stop after laying the tile grid."""
    _exit_with(wsi_pipeline.tile(slides, **flags))


@app.command()
@with_flags("Slides", "Features", "Jobs")
def extract(slides: Slides, **flags: Any) -> None:
    """Stop after storing features."""
    _exit_with(wsi_pipeline.extract(slides, **flags))


@app.command()
@with_flags("Stored features", *TRAINING)
def train(extractor: StoredExtractor = None, **flags: Any) -> None:
    """Cross-validate an aggregator on stored features. Needs no slide, encoder or network."""
    _exit_with(wsi_pipeline.train(extractor=extractor, **flags))


@app.command()
@with_flags("Stored features", *TRAINING)
def compare(
    aggregators: Annotated[str | None, Option(metavar="A,B,C", help="Or all. The first is the reference.")] = None,
    seeds: Annotated[str | None, Option(metavar="0,1,2", help="Repeat the folds and the training.")] = None,
    extractor: StoredExtractor = None,
    **flags: Any,
) -> None:
    """Train several aggregators on the same folds, with paired intervals."""
    _exit_with(wsi_pipeline.compare(aggregators=aggregators, seeds=seeds, extractor=extractor, **flags))


@app.command()
@with_flags("Slides", "Features", "Stored features", "Labels", "Run", "Own code", "Confidence", "Jobs")
def predict(model: Annotated[Path, MODEL], slides: Annotated[list[str] | None, SLIDES] = None, **flags: Any) -> None:
    """Apply a saved model to new slides, with the settings it was trained on, or to stored features."""
    _exit_with(wsi_pipeline.predict(slides or [], model=model, **flags))


@app.command()
@with_flags("Slides", "Features", "Stored features", "Labels", "Run", "Own code", "Jobs")
def embed(
    slides: Annotated[list[str] | None, SLIDES] = None, model: Annotated[Path | None, MODEL] = None, **flags: Any
) -> None:
    """Write a vector for each bag: a model's embeddings, or else its mean feature."""
    _exit_with(wsi_pipeline.embed(slides or [], model=model, **flags))


@app.command()
@with_flags("Run", "Own code")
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
) -> None:
    """Write attention and evidence as tables, heatmaps and QuPath files, and test whether attention matters."""
    _exit_with(
        wsi_pipeline.explain(ids or [], annotations=annotations, retention=retention, slide_folder=slides, **flags)
    )


@app.command()
@with_flags("Run", "Own code")
def report(**flags: Any) -> None:
    """Write a run's report.html again."""
    print(wsi_pipeline.report(**flags))


@app.command()
@with_flags("Run", "Own code")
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


@app.command()
@with_flags()
def status(
    as_json: Annotated[bool, Option("--json", help="Print every slide, as JSON.")] = False, **flags: Any
) -> None:
    """Show what is done, partial or failed, and why. Safe during a job."""
    states = wsi_pipeline.status(**flags)
    if as_json:
        print(json.dumps({"slides": [asdict(state) for state in states]}, indent=1))
    else:
        out = load_settings(flags.pop("config", None), flags.pop("settings"), flags).out
        print(listings.status_text(OutputFolder(out), states))


@app.command("import")
@with_flags()
def import_features(
    folder: Annotated[Path, Argument(help="The folder of feature files.")],
    name: Annotated[str, Option("--as", metavar="NAME", help="The feature set's name here.")],
    encoder: Annotated[str | None, Option(metavar="NAME", help="What made them, where the files don't say.")] = None,
    slide_mpp: Annotated[float | None, Option(metavar="X", help="The slides' microns per pixel.")] = None,
    **flags: Any,
) -> None:
    """Bring in features from CLAM, TRIDENT or STAMP, or plain .pt bags."""
    _exit_with(wsi_pipeline.import_features(folder, name, encoder=encoder, slide_mpp=slide_mpp, **flags))


@app.command("export")
@with_flags("Stored features")
def export_features(
    folder: Annotated[Path, Argument(help="The folder to write.")],
    format: Annotated[str, Option(metavar="clam|trident|stamp", help="The tool whose layout to write.")],
    slide_mpp: Annotated[float | None, Option(metavar="X", help="For imported features that have none.")] = None,
    **flags: Any,
) -> None:
    """Write features in another tool's layout."""
    _exit_with(wsi_pipeline.export_features(folder, format, slide_mpp=slide_mpp, **flags))  # type: ignore[arg-type]


@app.command()
def extractors() -> None:
    """List the encoders, with width, licence and access."""
    print(listings.extractors_text())


@app.command()
@with_flags()
def settings(**flags: Any) -> None:
    """List every setting with the value it has here, and the recipes."""
    print(listings.settings_text(load_settings(flags.pop("config", None), flags.pop("settings"), flags)))


@app.command()
def download(
    names: Annotated[
        list[str] | None, Argument(metavar="[EXTRACTORS]...", help="The encoders to fetch. Default: resnet50.")
    ] = None,
    extractor: Annotated[list[str] | None, Option(hidden=True)] = None,
) -> None:
    """Fetch encoders' weights now, for compute nodes with no network."""
    print("\n".join(map(str, wsi_pipeline.download([*(names or []), *(extractor or [])] or None))))


@app.command()
@with_flags()
def clean(
    yes: Annotated[bool, Option("--yes", help="Remove what is listed.")] = False,
    features: Annotated[str | None, Option(metavar="NAME", help="This feature set, instead of leftovers.")] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="This run, instead of leftovers.")] = None,
    **flags: Any,
) -> None:
    """List unfinished and unused work. With --yes, remove it."""
    wsi_pipeline.clean(yes=yes, features=features, name=name, **flags)


@app.command()
@with_flags("Features")
def doctor(
    full: Annotated[bool, Option("--full", help="Also check and time models and readers. Takes minutes.")] = False,
    json_file: Annotated[Path | None, Option(metavar="FILE", help="Write the results here too.")] = None,
    **flags: Any,
) -> None:
    """Check the installation, the device, the weights and the output folder."""
    checks = wsi_pipeline.doctor(full=full, json_file=json_file, **flags)
    print(table(["check", "result", ""], [[each.name, "ok" if each.ok else "FAILED", each.detail] for each in checks]))
    raise typer.Exit(0 if all(check.ok for check in checks) else 1)


@app.command()
@with_flags("Features")
def demo(**flags: Any) -> None:
    """Run everything on generated slides, in wsi-demo/."""
    _exit_with(wsi_pipeline.demo(**flags))
