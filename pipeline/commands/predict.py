"""`predict`, `calibrate` and `embed`: a saved model on new slides, or on stored features."""

from collections.abc import Sequence
from typing import Unpack

from wsi_pipeline.commands.result import Result, announce
from wsi_pipeline.features.slide_work import after_slides
from wsi_pipeline.features.sources import Slides, listed
from wsi_pipeline.models.prediction.calibration_run import Calibrate
from wsi_pipeline.models.prediction.embedding import Embed
from wsi_pipeline.models.prediction.model_features import settings_for
from wsi_pipeline.models.prediction.new_bags import BagsCommand, Made
from wsi_pipeline.models.prediction.prediction_run import Predict
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.reports.pages.contact_sheet import write_contact_sheet
from wsi_pipeline.reports.report import ensure_report
from wsi_pipeline.runner.job import open_job
from wsi_pipeline.settings.config import Config, Overrides, PathLike, Values, build_settings, given_values, read_configs
from wsi_pipeline.settings.keyword_types import CalibrateFlags, EmbedFlags, PredictFlags
from wsi_pipeline.settings.keywords import takes_flags
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import UsageError


@takes_flags
def predict(
    slides: Slides = (),
    *,
    model: PathLike,
    dry_run: bool = False,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[PredictFlags],
) -> Result:
    """Apply a saved model to slides, with the settings it was trained on, or to stored features.

    Args:
        slides: Files, folders, a glob or a table of paths. Without any, stored features are used.
        model: A model folder, the run that holds one, or hf:OWNER/NAME.
        dry_run: Only say what would be computed from the slides, and why.
        config: TOML files or recipes. What they say about a training cohort is not used.
        settings: Any settings by name, as `--set` gives them.
        flags: The command's flags, as keywords.
    """
    sources = listed(slides)
    chosen, saved = _open_model(model, read_configs(config), given_values(settings, flags), sources)
    return _on_new_bags(Predict(chosen, saved), sources, dry_run)


@takes_flags
def calibrate(
    slides: Slides = (),
    *,
    model: PathLike,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[CalibrateFlags],
) -> Result:
    """Refit a model's calibration, prediction sets, threshold and unfamiliarity on labelled local patients.

    The network is unchanged. The new model is written to runs/NAME/model.

    Args:
        slides: Files, folders, a glob or a table of paths. Without any, stored features are used.
        model: A model folder, the run that holds one, or hf:OWNER/NAME.
        config: TOML files or recipes. What they say about a training cohort is not used.
        settings: Any settings by name, as `--set` gives them.
        flags: The command's flags, as keywords.
    """
    sources = listed(slides)
    chosen, saved = _open_model(model, read_configs(config), given_values(settings, flags), sources)
    return _on_new_bags(Calibrate(chosen, saved), sources)


@takes_flags
def embed(
    slides: Slides = (),
    *,
    model: PathLike | None = None,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[EmbedFlags],
) -> Result:
    """Write a vector for each bag: its embeddings in a model's folds side by side, or else its mean feature.

    Args:
        slides: Files, folders, a glob or a table of paths. Without any, stored features are used.
        model: A model folder, the run that holds one, or hf:OWNER/NAME.
        config: TOML files or recipes.
        settings: Any settings by name, as `--set` gives them.
        flags: The command's flags, as keywords.
    """
    sources = listed(slides)
    configured = read_configs(config)
    given = given_values(settings, flags)
    if model is None:
        # A config file's `name` is its training run's, and slides take the place of its `features`.
        unused = ("name", "features") if sources else ("name",)
        chosen = build_settings({name: value for name, value in configured.items() if name not in unused}, given)
        return _on_new_bags(Embed(chosen, None), sources)
    chosen, saved = _open_model(model, configured, given, sources)
    return _on_new_bags(Embed(chosen, saved), sources)


def _open_model(
    location: PathLike, configured: Values, given: Values, sources: Sequence[PathLike]
) -> tuple[Settings, SavedModel]:
    model = SavedModel.open(location)
    settings = settings_for(model, configured, given, from_slides=bool(sources))
    return settings, model.trusting(settings.network.aggregator)


def _on_new_bags(call: BagsCommand, sources: Sequence[PathLike], dry_run: bool = False) -> Result:
    if dry_run and not sources:
        raise UsageError("A dry run says what would be computed from slides. Give slides, or leave it out.")
    call.check(from_slides=bool(sources))
    if not sources:
        with open_job(call.settings, call.command) as job:
            features = call.stored_features(job)
            result = Result(job.folder.root, counts=job.counts)
            _report(result, call.make(job, features))
            return result
    work = call.plan_slides(sources, download=not dry_run)
    if dry_run:
        work.dry_run()
        return Result(work.folder.root, list(work.states.values()))
    with open_job(call.settings, call.command) as job:
        work.run(job)
        write_contact_sheet(work.folder, work.keys, work.states)
        result = Result.of_slides(work, job)
        if work.done():
            with after_slides(result.slides):
                features = call.with_model_rules(work.feature_set(work.feature_sets[0]))
                _report(result, call.make(job, features))
        return result


def _report(result: Result, made: Made) -> None:
    ensure_report(made.run, made.account)
    announce(result, made.run)
