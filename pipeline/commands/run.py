"""`run`, and the commands that stop after one of its stages."""

import shlex
from typing import Unpack, cast

from wsi_pipeline.commands.predict import predict
from wsi_pipeline.commands.result import Result
from wsi_pipeline.commands.train import train_named
from wsi_pipeline.features.keys import Stage
from wsi_pipeline.features.slide_work import SlideWork
from wsi_pipeline.features.sources import Slides, find_slides, listed
from wsi_pipeline.models.cohorts import split_settings, training_cohort, training_reader
from wsi_pipeline.models.training.curves import check_tensorboard
from wsi_pipeline.models.training.experiment import check_models, plan_training
from wsi_pipeline.models.training.repeats import runs_by_seed
from wsi_pipeline.models.training.running import folds_left
from wsi_pipeline.models.training.screen import with_targets
from wsi_pipeline.reports.pages.contact_sheet import write_contact_sheet
from wsi_pipeline.runner.console import say
from wsi_pipeline.runner.folder import checked_name
from wsi_pipeline.runner.job import open_job
from wsi_pipeline.settings.config import Config, Overrides, PathLike, load_settings
from wsi_pipeline.settings.effects import check_no_training
from wsi_pipeline.settings.keyword_types import ExtractFlags, PredictFlags, RunFlags, SegmentFlags, TileFlags
from wsi_pipeline.settings.keywords import takes_flags
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.common.user_code import folder_safe
from wsi_pipeline.stages.tasks.catalogue import TASKS


@takes_flags
def run(
    slides: Slides,
    *,
    model: PathLike | None = None,
    dry_run: bool = False,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[RunFlags],
) -> Result:
    """Run every stage that is not cached. With `labels` it trains, and with `model` it predicts.

    Args:
        slides: Files, folders, patterns, or a table with a `path` column.
        model: A saved model to apply to the slides.
        dry_run: Only say what would be computed, and why.
        config: A config file or a recipe's name, or a list of them.
        settings: Any settings by name, as `--set` takes them.
        **flags: The command's flags.
    """
    if model is not None:
        return predict(
            slides, model=model, dry_run=dry_run, config=config, settings=settings, **cast(PredictFlags, flags)
        )
    chosen = with_targets(load_settings(config, settings, flags))
    if not chosen.labels.asks_to_train:
        check_no_training(chosen)
        return _up_to("extract", slides, chosen, "run", dry_run)

    found = find_slides(listed(slides))
    name = checked_name(chosen.name or chosen.network.label, "--name")
    runs_by_seed(name, chosen)  # It refuses a seed that is none.
    _check_training(chosen, [slide.id for slide in found])
    work = SlideWork(found, chosen, "extract", download=not dry_run)
    names = [f"{name}-{folder_safe(weights.spec.name)}" if len(work.weights) > 1 else name for weights in work.weights]
    trainings = dict(zip(work.feature_sets, names, strict=True))
    if dry_run:
        return _dry_run(work, trainings)
    with open_job(chosen, "run") as job:
        work.run(job)
        write_contact_sheet(work.folder, work.keys, work.states)
        result = Result.of_slides(work, job)
        for feature_set, name in trainings.items() if work.done() else ():
            train_named(job, result, name, chosen, work.feature_set(feature_set))
        return result


@takes_flags
def segment(
    slides: Slides, *, config: Config = None, settings: Overrides = None, **flags: Unpack[SegmentFlags]
) -> Result:
    """Find the tissue, and write outlines, previews and the contact sheet. The parameters are those of `run`."""
    return _up_to("segment", slides, load_settings(config, settings, flags), "segment")


@takes_flags
def tile(slides: Slides, *, config: Config = None, settings: Overrides = None, **flags: Unpack[TileFlags]) -> Result:
    """Find the tissue and lay the tile grid on it. The parameters are those of `run`."""
    return _up_to("tile", slides, load_settings(config, settings, flags), "tile")


@takes_flags
def extract(
    slides: Slides, *, config: Config = None, settings: Overrides = None, **flags: Unpack[ExtractFlags]
) -> Result:
    """Take slides as far as feature stores. The parameters are those of `run`."""
    return _up_to("extract", slides, load_settings(config, settings, flags), "extract")


def _check_training(settings: Settings, slides: list[str]) -> None:
    """A typing error must not wait for days of extraction."""
    check_models(settings, [settings])
    if settings.jobs.tensorboard:
        check_tensorboard()
    reader = training_reader(settings, slides)
    if not settings.labels.screen:
        cohort = training_cohort(reader, settings)
        make_splits(TASKS[cohort.task], cohort, split_settings(settings), settings.train.seed, settings.labels)
    if code := settings.network.located().code:
        from wsi_pipeline.stages.aggregate.networks.own import class_and_options

        class_and_options(code, settings.network)


def _dry_run(work: SlideWork, trainings: dict[str, str]) -> Result:
    """Print what would be computed, and why. `trainings` has the name of the run for each feature set."""
    is_cached = work.dry_run()
    for feature_set, name in trainings.items():
        if not is_cached or not work.done() or work.settings.labels.screen:
            print(f"{name}: would train on the result, unless the folds turn out to be cached.")
            continue
        folds = folds_left(work.folder, plan_training(work.feature_set(feature_set), runs_by_seed(name, work.settings)))
        why = ": none is stored for these features, labels and settings" if folds else ""
        print(f"{name}: {len(folds)} folds to train{why}.")
    return Result(work.folder.root, list(work.states.values()))


def _up_to(stage: Stage, slides: Slides, settings: Settings, command: str, dry_run: bool = False) -> Result:
    work = SlideWork(find_slides(listed(slides)), settings, stage, download=not dry_run)
    if dry_run:
        return _dry_run(work, {})
    with open_job(settings, command) as job:
        work.run(job)
        write_contact_sheet(work.folder, work.keys, work.states)
        result = Result.of_slides(work, job)
    if result.features and work.done():
        words = ["--out", str(settings.out), "--features", result.features[0].name]
        say(f"Next: wsi-pipeline train {shlex.join(words)} --labels LABELS.csv --target COLUMN")
    return result
