"""`train` and `compare`: cross-validation on stored features."""

from typing import Unpack

from wsi_pipeline.commands.result import Result, announce_training
from wsi_pipeline.features.feature_set import FeatureSet, open_set
from wsi_pipeline.features.linked_sets import require_features
from wsi_pipeline.features.slide_work import after_slides
from wsi_pipeline.models.pairing import check_finished_runs, compare_finished_runs
from wsi_pipeline.models.training.by_cohort import train_by_cohort
from wsi_pipeline.models.training.comparison import check_comparison, open_compared, plan_members, train_comparison
from wsi_pipeline.models.training.experiment import check_models, plan_training
from wsi_pipeline.models.training.repeats import runs_by_seed, train_repeats
from wsi_pipeline.models.training.running import Summary, Training
from wsi_pipeline.models.training.screen import train_screen, with_targets
from wsi_pipeline.runner.folder import OutputFolder, checked_name
from wsi_pipeline.runner.job import Job, open_job
from wsi_pipeline.settings.config import Config, Overrides, load_settings
from wsi_pipeline.settings.keyword_types import CompareFlags, TrainFlags
from wsi_pipeline.settings.keywords import takes_flags
from wsi_pipeline.settings.sections import Settings


@takes_flags
def train(*, config: Config = None, settings: Overrides = None, **flags: Unpack[TrainFlags]) -> Result:
    """Cross-validate an aggregator on stored features. It needs no slide, encoder or network.

    Args:
        config: A config file or a recipe's name, or a list of them.
        settings: Any settings by name, as `--set` takes them.
        **flags: The command's flags. Several targets make a screen.
    """
    chosen = with_targets(load_settings(config, settings, flags))
    name = checked_name(chosen.name or chosen.network.label, "--name")
    check_models(chosen, [chosen])
    require_features(OutputFolder(chosen.out), chosen.features)
    with open_job(chosen, "train") as job:
        features = open_set(job.folder, chosen, for_training=True)
        result = _result_on(job, features)
        train_named(job, result, name, chosen, features)
        return result


@takes_flags
def compare(*, config: Config = None, settings: Overrides = None, **flags: Unpack[CompareFlags]) -> Result:
    """Compare aggregators, feature sets or finished runs on the same patients and folds, each with the first.

    The parameters are those of `train`, with `aggregators`, `sweep`, `by` and `runs`. `features` may name several
    sets. Where models are trained, `linear` is added as the floor.
    """
    chosen = with_targets(load_settings(config, settings, flags))
    name = checked_name(chosen.name or "compare", "--name")
    if chosen.compare.runs:
        return _compare_finished(name, chosen)
    check_comparison(name, chosen)
    require_features(OutputFolder(chosen.out), chosen.features)
    with open_job(chosen, "compare") as job:
        sets = open_compared(job.folder, chosen)
        result = _result_on(job, *sets.values())
        if chosen.compare.by:
            announce_training(result, *train_by_cohort(job, name, chosen, sets))
        else:
            announce_training(result, train_comparison(job, name, chosen, plan_members(chosen, sets), sets))
        return result


def train_named(job: Job, result: Result, name: str, settings: Settings, features: FeatureSet) -> None:
    """Add a run, or a screen of several targets, to the result."""
    if settings.labels.screen:
        training = train_screen(job, name, settings, features)
    else:
        with after_slides(result.slides):
            experiments = plan_training(features, runs_by_seed(name, settings))
        training = train_repeats(job, name, experiments, features)
    announce_training(result, training)


def _compare_finished(name: str, settings: Settings) -> Result:
    check_finished_runs(name, settings)
    OutputFolder(settings.out).require()
    with open_job(settings, "compare") as job:
        result = _result_on(job)
        summary = Summary(*compare_finished_runs(job.folder, name, settings.compare.runs))
        announce_training(result, Training(summary=summary))
        return result


def _result_on(job: Job, *sets: FeatureSet) -> Result:
    """Begin the result of a call that reads these feature sets."""
    return Result(job.folder.root, features=[job.folder.feature_set(own.name) for own in sets], counts=job.counts)
