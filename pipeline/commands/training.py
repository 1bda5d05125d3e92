"""The training that `train`, `run`, `compare` and screens share."""

from collections.abc import Sequence
from typing import NamedTuple

from wsi_pipeline.commands.result import Result
from wsi_pipeline.inputs.experiment import Experiment
from wsi_pipeline.inputs.feature_sets import FeatureSet, open_set
from wsi_pipeline.inputs.roster import claim_for_training
from wsi_pipeline.inputs.runs import Run
from wsi_pipeline.inputs.set_choice import choose_set
from wsi_pipeline.records.runs import Account, RunRecord
from wsi_pipeline.records.settings import Settings
from wsi_pipeline.runner.console import ProgressDisplay, say, warn
from wsi_pipeline.runner.engines.worker import Crash
from wsi_pipeline.runner.files import remove
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job import Job
from wsi_pipeline.runner.step import ensure, find_anywhere
from wsi_pipeline.stages.errors import PipelineError, listing
from wsi_pipeline.steps.fold import FoldStep, OutOfMemory
from wsi_pipeline.steps.report import ensure_report
from wsi_pipeline.steps.run_step import account_of
from wsi_pipeline.steps.slide_state import SlideState, left_behind
from wsi_pipeline.steps.training import TrainingStep


class Trained(NamedTuple):
    run: Run
    account: Account


def stored_features(job: Job, settings: Settings) -> tuple[Result, FeatureSet, list[SlideState]]:
    """Open the set that a call means, with the states of the slides that it lacks."""
    name = choose_set(job.folder, settings.features, settings)
    features = open_set(job.folder, name, named=name == settings.features)
    claim_for_training(job.folder, name)
    result = Result(job.folder.root, features=[job.folder.feature_set(name)])
    return result, features, left_behind(job.folder, name, list(features.stores))


def training_steps(folder: OutputFolder, experiments: Sequence[Experiment]) -> list[TrainingStep]:
    return [TrainingStep(folder, each.name, each.key, each) for each in experiments]


def folds_left(steps: Sequence[TrainingStep]) -> list[FoldStep]:
    distinct = {step.experiment.model_key: step for step in steps if not find_anywhere(step)}
    return [fold for step in distinct.values() for fold in step.folds if not find_anywhere(fold)]


def train_all(
    job: Job,
    experiments: Sequence[Experiment],
    features: FeatureSet,
    states: Sequence[SlideState],
    reports: bool = True,
) -> tuple[dict[str, Trained], list[str]]:
    """Return the runs that were finished, and why the others were not. One model's failure stops no other."""
    steps, failures, failed, trained = training_steps(job.folder, experiments), dict[str, str](), 0, {}
    for step in steps:
        _tell_changes(step)
    folds = folds_left(steps)
    for experiment in {fold.experiment.model_key: fold.experiment for fold in folds}.values():
        _try_own_aggregator(experiment, features)
    with ProgressDisplay("Folds", len(folds)) as display:
        for fold, outcome in job.engines.share(folds, display.event):
            if went_wrong := isinstance(outcome, Crash | OutOfMemory):
                failures.setdefault(fold.experiment.model_key, _failure(fold, outcome, features))
                failed += 1
            display.finish(fold.label, "failed" if went_wrong else outcome, went_wrong)
    cached = sum(len(step.folds) for step in steps) - len(folds)
    say(f"Folds: {len(folds) - failed} computed, {cached} cached{f', {failed} failed' if failed else ''}.")
    for step in (step for step in steps if step.experiment.model_key not in failures):
        account = account_of(features.stores, states, step.experiment.cohort, step.experiment.warnings)
        trained[step.name] = Trained(
            Run(job.folder, ensure(step, features, account), step.experiment.settings.network.code), account
        )
        with job.folder.lock("runs"):  # Another job may be copying a fold from there.
            remove(job.folder.checkpoints(step.experiment.model_key))
        if reports:
            ensure_report(*trained[step.name])
    return trained, list(failures.values())


def raise_failures(failures: Sequence[str]) -> None:
    if failures:
        raise PipelineError("\n".join(failures))


def _try_own_aggregator(experiment: Experiment, features: FeatureSet) -> None:
    if code := (network := experiment.settings.network).code:
        from wsi_pipeline.stages.aggregate.networks.own import try_contract

        placed = all(features.stores[slide].has_coords for slide in experiment.stamps)
        if ignored := try_contract(code, network, experiment.features.width, placed):
            warn(f"{code} takes no {listing(ignored)}, so that setting has no effect on it.")


def _tell_changes(step: TrainingStep) -> None:
    """Say which slides differ from those of the run that has this name now."""
    if (earlier := step.place.read_record(RunRecord)) and earlier.kind == "train":
        then, now = earlier.stamps, step.experiment.stamps
        changes = {
            "changed": [slide for slide in now if then.get(slide, now[slide]) != now[slide]],
            "new": sorted(now.keys() - then.keys()),
            "no longer used": sorted(then.keys() - now.keys()),
        }
        if told := [f"{len(slides)} {what}: {listing(slides)}" for what, slides in changes.items() if slides]:
            warn(f"The slides of {step.name} differ from its last training's. {'; '.join(told)}")


def _failure(fold: FoldStep, outcome: Crash | OutOfMemory, features: FeatureSet) -> str:
    if isinstance(outcome, Crash):
        return (
            f"The worker training {fold.label} {outcome.cause}. Finished epochs are kept. "
            "If memory is short, lower --set train.memory_share and run the command again."
        )
    samples = fold.experiment.cohort.samples
    tiles, name = max((sum(features.stores[slide].tiles for slide in each.slides), each.id) for each in samples)
    remedy = "lower --set train.memory_share" if outcome.device == "cpu" else "use --device cpu"
    return (
        f"{fold.label} ran out of memory on {outcome.device}, so {fold.experiment.name} has no result. The largest "
        f"bag is {name}, with {tiles} tiles. Finished epochs are kept: run the command again with more free memory, "
        f"or {remedy}."
    )
