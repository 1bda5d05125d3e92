"""`embed`: a vector for each bag."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Unpack

from wsi_pipeline.commands.new_bags import on_new_bags
from wsi_pipeline.commands.result import Result
from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.keys import VERSIONS
from wsi_pipeline.features.sources import Slides, listed
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.models.cohorts import reading_context
from wsi_pipeline.models.prediction.embedding import EmbeddingStep
from wsi_pipeline.models.run_step import account_of
from wsi_pipeline.models.runs import Run, run_of
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.reports.report import ensure_report
from wsi_pipeline.runner.console import say, warn
from wsi_pipeline.runner.job import Job
from wsi_pipeline.runner.records import digest
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.settings.config import Config, Overrides, PathLike, build_settings, given_values, read_configs
from wsi_pipeline.settings.keyword_types import EmbedFlags
from wsi_pipeline.settings.keywords import shows_flags
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.cohort.new_slides import cohort_without_model
from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.tasks.catalogue import task_for


@shows_flags
def embed(
    slides: Slides = (),
    *,
    model: PathLike | None = None,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[EmbedFlags],
) -> Result:
    """Write a vector for each bag: its embeddings in a model's folds side by side, or else its mean feature."""
    sources, configured, given = listed(slides), read_configs(config), given_values(settings, flags)
    if saved := None if model is None else SavedModel.open(Path(model)):
        chosen = saved.settings_for(configured, given, from_slides=bool(sources))
        saved = saved.trusting(chosen.network.aggregator)
    else:  # A config file's `name` is its training run's, and slides take the place of its `features`.
        unused = ("name", "features") if sources else ("name",)
        chosen = build_settings({name: value for name, value in configured.items() if name not in unused}, given)
    return on_new_bags("embed", sources, chosen, saved, partial(_embed, saved, chosen), partial(_cohort, saved, chosen))


def _cohort(model: SavedModel | None, settings: Settings, slides: list[str]) -> Cohort:
    if model:
        return model.cohort(settings, slides, with_covariates=False)
    return cohort_without_model(settings.labels, slides, task_for, reading_context(settings))


def _embed(
    model: SavedModel | None, settings: Settings, job: Job, features: FeatureSet, states: Sequence[SlideState]
) -> Run:
    slides = list(features.stores)
    described, warnings = features.describe(slides), features.warnings(slides)
    if model:
        model.check_features(described.identity, features.name)
        warnings += model.doubts(described)
    cohort = _cohort(model, settings, slides)
    for warning in (warnings := [*warnings, *cohort.notices()]):
        warn(warning)
    bags = [
        features.name,
        features.stamps(slides),
        cohort.task,
        cohort.level,
        [asdict(each) for each in cohort.samples],
    ]
    key, account = (
        digest(VERSIONS["embed"], "embed", model and model.key, bags),
        account_of(slides, states, cohort, warnings),
    )
    step = EmbeddingStep(job.folder, settings.name or "embed", key, model, features, cohort)
    run = run_of(job.folder, ensure(step, account, job.engines))
    say(f"Embeddings: {len(cohort.samples)} {'computed' if run.stored.fresh else 'cached'}.")
    ensure_report(run, account)
    return run
