"""The public functions. `settings` holds what `--set` would, and `**flags` the command's other flags."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from wsi_pipeline import jobs
from wsi_pipeline.config import Config, PathLike, build_settings, given_values, load_settings, read_configs
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.result import Result
from wsi_pipeline.slidework.plan import find_weights
from wsi_pipeline.slidework.state import SlideState
from wsi_pipeline.slidework.survey import folder_states

Slides = PathLike | Iterable[PathLike]
Overrides = Mapping[str, Any] | None


def run(
    slides: Slides,
    *,
    model: PathLike | None = None,
    dry_run: bool = False,
    config: Config = None,
    settings: Overrides = None,
    **flags: Any,
) -> Result:
    """Run every stage that is not cached. With `labels` it trains, and with `model` it predicts."""
    if model is not None:
        return predict(slides, model=model, dry_run=dry_run, config=config, settings=settings, **flags)
    return jobs.run_slides(_listed(slides), load_settings(config, settings, flags), "extract", True, dry_run)


def segment(slides: Slides, *, config: Config = None, settings: Overrides = None, **flags: Any) -> Result:
    """Find the tissue, and write outlines, previews and the contact sheet."""
    return jobs.run_slides(_listed(slides), load_settings(config, settings, flags), "segment")


def tile(slides: Slides, *, config: Config = None, settings: Overrides = None, **flags: Any) -> Result:
    """Find the tissue and lay the tile grid on it."""
    return jobs.run_slides(_listed(slides), load_settings(config, settings, flags), "tile")


def extract(slides: Slides, *, config: Config = None, settings: Overrides = None, **flags: Any) -> Result:
    """Take slides as far as feature stores."""
    return jobs.run_slides(_listed(slides), load_settings(config, settings, flags), "extract")


def train(*, config: Config = None, settings: Overrides = None, **flags: Any) -> Result:
    """Cross-validate an aggregator on stored features. Needs no slide, encoder or network."""
    return jobs.train_stored(load_settings(config, settings, flags), comparing=False)


def compare(*, config: Config = None, settings: Overrides = None, **flags: Any) -> Result:
    """Train several aggregators on the same folds, and compare each with the first."""
    return jobs.train_stored(load_settings(config, settings, flags), comparing=True)


def predict(
    slides: Slides = (),
    *,
    model: PathLike,
    dry_run: bool = False,
    config: Config = None,
    settings: Overrides = None,
    **flags: Any,
) -> Result:
    """Apply a saved model to slides, with the settings it was trained on, or to stored features."""
    return jobs.apply_model(_listed(slides), Path(model), read_configs(config), given_values(settings, flags), dry_run)


def explain(
    slides: str | Iterable[str] = (),
    *,
    annotations: PathLike | None = None,
    retention: bool | None = None,
    config: Config = None,
    settings: Overrides = None,
    **flags: Any,
) -> Result:
    """Write attention maps for these slide ids, or for all of a run's, and test whether the attention matters."""
    from wsi_pipeline.reporting.explanation import explain_run

    regions = None if annotations is None else Path(annotations)
    return explain_run(load_settings(config, settings, flags), list(map(str, _listed(slides))), regions, retention)


def report(*, config: Config = None, settings: Overrides = None, **flags: Any) -> Path:
    """Write a run's report.html again, with whatever `explain` has added."""
    from wsi_pipeline.reporting.report import rewrite_report

    return rewrite_report(load_settings(config, settings, flags))


def status(*, config: Config = None, settings: Overrides = None, **flags: Any) -> list[SlideState]:
    """Return each slide's state under the latest run's settings."""
    folder = OutputFolder(load_settings(config, settings, flags).out)
    folder.require()
    return folder_states(folder)


def import_features(
    folder: PathLike,
    name: str,
    *,
    encoder: str | None = None,
    config: Config = None,
    settings: Overrides = None,
    **flags: Any,
) -> Result:
    """Store the features of CLAM, TRIDENT or STAMP, or plain .pt bags, as the feature set `name`."""
    from wsi_pipeline.exchange import import_folder

    return import_folder(Path(folder), name, encoder, load_settings(config, settings, flags))


def export_features(
    folder: PathLike,
    format: Literal["clam", "trident", "stamp"],
    *,
    config: Config = None,
    settings: Overrides = None,
    **flags: Any,
) -> Result:
    """Write a feature set in another tool's layout."""
    from wsi_pipeline.exchange import export_set

    return export_set(Path(folder), format, load_settings(config, settings, flags))


def download(extractor: str | Sequence[str] | None = None, *, config: Config = None) -> list[Path]:
    """Fetch encoders' weights into the Hugging Face cache, for nodes that have no network."""
    return [weights.path for weights in find_weights(load_settings(config, None, {"extractor": extractor}).extract)]


def clean(*, yes: bool = False, config: Config = None, settings: Overrides = None, **flags: Any) -> list[Path]:
    """List the files that can go and, with `yes`, remove them. Features and runs go only when a flag names them."""
    from wsi_pipeline.cleaning import clean_folder

    # A config file's `features` and `name` are there for training, and must not choose what is deleted.
    stored = {name: value for name, value in read_configs(config).items() if name == "out"}
    return clean_folder(build_settings(stored, given_values(settings, flags)), yes)


def _listed(slides: Slides) -> list[PathLike]:
    return [slides] if isinstance(slides, str | os.PathLike) else list(slides)
