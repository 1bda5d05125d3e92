"""`train`."""

from collections.abc import Sequence
from typing import Unpack

from wsi_pipeline.commands.result import Result, announce
from wsi_pipeline.commands.screen import screen
from wsi_pipeline.commands.slidework import after_slides, refuse_shard
from wsi_pipeline.commands.training import raise_failures, stored_features, train_all
from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.models.cohorts import training_cohort
from wsi_pipeline.models.training.experiment import plan_experiments, read_tables
from wsi_pipeline.runner.folder import OutputFolder, checked_name
from wsi_pipeline.runner.job import Job, open_job
from wsi_pipeline.settings.config import Config, Overrides, load_settings
from wsi_pipeline.settings.keyword_types import TrainFlags
from wsi_pipeline.settings.keywords import shows_flags
from wsi_pipeline.settings.sections import Settings


@shows_flags
def train(*, config: Config = None, settings: Overrides = None, **flags: Unpack[TrainFlags]) -> Result:
    """Cross-validate an aggregator on stored features. Needs no slide, encoder or network."""
    chosen = load_settings(config, settings, flags)
    name = checked_name(chosen.name or chosen.network.label, "--name")
    refuse_shard(chosen.jobs.shard)
    OutputFolder(chosen.out).require()
    with open_job(chosen, "train") as job:
        result, features, states = stored_features(job, chosen)
        train_named(job, result, name, chosen, features, states)
        return result


def train_named(
    job: Job, result: Result, name: str, settings: Settings, features: FeatureSet, states: Sequence[SlideState]
) -> None:
    """Add a run, or a screen of several targets, to the result."""
    if settings.labels.screen:
        screen(job, result, name, settings, features, states)
        return
    with after_slides(result.slides):
        experiments = plan_experiments(
            features, {name: settings}, training_cohort(read_tables(features, settings), settings)
        )
    trained, failures = train_all(job, experiments, features, states)
    raise_failures(failures)
    announce(result, trained[name].run)
