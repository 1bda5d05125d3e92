"""Training experiments: their folds go to the workers, and each finished experiment becomes a run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.models.differences import Setup, describe_differences, differences
from wsi_pipeline.models.run_records import Account, RunRecord, TrainingRecord
from wsi_pipeline.models.run_step import account_of, on_a_worker
from wsi_pipeline.models.runs import FINAL, Run, ScoredRun
from wsi_pipeline.models.training.curves import LiveCurves, check_tensorboard, finish_curves
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.models.training.final import FinalModel, FinalStep, ReuseFinalTask, finished_final, on_all_patients
from wsi_pipeline.models.training.fold import FoldStep, OutOfMemory
from wsi_pipeline.models.training.inner import inner_experiments
from wsi_pipeline.models.training.learning_curve import LEARNING_CURVE, LearningCurveStep, smaller_experiments
from wsi_pipeline.models.training.merged_fold import fold_steps
from wsi_pipeline.models.training.training_run import TrainingStep
from wsi_pipeline.runner.console import ProgressDisplay, say, warn
from wsi_pipeline.runner.files import remove
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job import Counts, Job
from wsi_pipeline.runner.step import adopt, ensure
from wsi_pipeline.runner.workers.worker import Crash
from wsi_pipeline.stages.common.errors import listing


class TrainedRun(NamedTuple):
    """A finished training, and what this call knows of the slides around its cohort."""

    run: ScoredRun
    account: Account


class Summary(NamedTuple):
    """A comparison or a screen, and what this call knows of its slides."""

    run: Run
    account: Account


@dataclass
class Training:
    """What came of a call's experiments. One model's failure stops no other.

    Attributes:
        runs: The finished runs, by name.
        failures: Why the others were not finished, by the key of the model that failed.
        summary: The run that sums them up, if there is one.
    """

    runs: dict[str, TrainedRun] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    summary: Summary | None = None


def train_all(job: Job, experiments: Sequence[Experiment], features: FeatureSet) -> Training:
    """Train whatever is not cached."""
    if any(experiment.settings.jobs.tensorboard for experiment in experiments):
        check_tensorboard()
    steps = [TrainingStep(job.folder, experiment.name, experiment.key, experiment) for experiment in experiments]
    for step in steps:
        _warn_of_changes(step)
    cached = {step.name: adopt(step) for step in steps}
    unfinished = [experiment for experiment in experiments if not cached[experiment.name]]
    inner = {experiment.name: list(inner_experiments(experiment).values()) for experiment in unfinished}
    training = Training(failures=_train_folds(job, experiments, unfinished, features, "Folds", followed=True))
    if all_inner := [experiment for of_one in inner.values() for experiment in of_one]:
        say("The validation patients are too few to set the threshold on, so each fold gets inner folds.")
        training.failures |= _train_folds(job, all_inner, all_inner, features, "Inner folds")

    for step in steps:
        experiment = step.experiment
        needed = [model for part in (experiment, *inner.get(step.name, ())) for model in part.trained]
        has_failed = any(model.model_key in training.failures for model in needed)
        if has_failed and not cached[step.name]:
            continue
        account = account_of(features, experiment.cohort, experiment.warnings)
        stored = cached[step.name] or ensure(step, features, account, job.engines)
        run = ScoredRun(job.folder, stored, experiment.settings.network.code)
        training.runs[step.name] = TrainedRun(run, account)
        _drop_checkpoints(job.folder, [experiment])
        finish_curves(job.folder, experiment, run.record.parts)
        if experiment.settings.final:
            training.failures |= _fit_final(job, run, experiment, features)
    curved = [
        step.experiment for step in steps if step.name in training.runs and step.experiment.settings.learning_curve
    ]
    training.failures |= _train_learning_curves(job, curved, training.runs, features)
    return training


def folds_left(folder: OutputFolder, experiments: Iterable[Experiment]) -> list[FoldStep]:
    """Return the folds that have yet to be trained. One that several experiments share is listed once."""
    folds = (fold for experiment in experiments for step in fold_steps(folder, experiment) for fold in step.left())
    return list({fold.subject: fold for fold in folds}.values())


def _train_folds(
    job: Job,
    asked: Sequence[Experiment],
    unfinished: Sequence[Experiment],
    features: FeatureSet,
    title: str,
    followed: bool = False,
) -> dict[str, str]:
    """Train the folds that the `unfinished` experiments lack. Return why models failed, by their keys.

    If they are `followed`, their epochs are written out as they end.
    """
    folds = folds_left(job.folder, unfinished)
    for experiment in {fold.experiment.model_key: fold.experiment for fold in folds}.values():
        _try_own_aggregator(experiment, features)
    models = {model.model_key: model for experiment in asked for model in experiment.trained}
    cached = sum(len(model.splits) for model in models.values()) - len(folds)

    failures: dict[str, str] = {}
    failed = 0
    curves = LiveCurves(job.folder, unfinished if followed else ())
    with ProgressDisplay(title, len(folds), cached=cached) as display:

        def on_event(event: dict[str, Any]) -> None:
            if "history" in event:
                curves.add(event["model_key"], event["fold"], event["history"])
            else:
                display.event(event)

        for fold, outcome in job.engines.share(folds, on_event):
            if isinstance(outcome, Crash | OutOfMemory):
                failures.setdefault(fold.experiment.model_key, _describe_failure(fold, outcome, features))
                failed += 1
                display.finish(fold.label, "failed", failed=True)
            else:
                display.finish(fold.label, outcome)
    curves.close()
    job.count(title, Counts(computed=len(folds) - failed, cached=cached, failed=failed))
    return failures


def _fit_final(job: Job, run: ScoredRun, experiment: Experiment, features: FeatureSet) -> dict[str, str]:
    step = FinalStep(job.folder, run, FINAL, "")
    if adopt(step):
        return {}
    if finished := finished_final(job.folder, experiment):
        reused = on_a_worker(ReuseFinalTask(job.folder, experiment, finished), job.engines, "Final model")
        ensure(step, experiment, reused, job.engines)
        job.count("Final model", Counts(computed=0, cached=1, failed=0))
        return {}
    candidates = experiment.trained
    if folds_left(job.folder, candidates):  # `clean` may have removed their folds, which know the best epochs.
        failures = _train_folds(job, candidates, candidates, features, "Folds")
        if failures:
            return failures
    final = on_all_patients(job.folder, experiment)
    failures = _train_folds(job, [final], [final], features, "Final model")
    if not failures:
        ensure(step, experiment, FinalModel.trained(job.folder, final), job.engines)
        _drop_checkpoints(job.folder, [final, *final.trained])
    return failures


def _train_learning_curves(
    job: Job, experiments: Sequence[Experiment], runs: Mapping[str, TrainedRun], features: FeatureSet
) -> dict[str, str]:
    """Give each of these finished experiments its learning curve. Return why models failed, by their keys."""
    steps = {
        whole.name: LearningCurveStep(job.folder, runs[whole.name].run, LEARNING_CURVE, "") for whole in experiments
    }
    missing = [(whole, smaller_experiments(whole)) for whole in experiments if not adopt(steps[whole.name])]
    if not missing:
        return {}
    everything = [experiment for _, smaller in missing for experiment in smaller.values()]
    failures = _train_folds(job, everything, everything, features, "Learning curve")
    for whole, smaller in missing:
        trained = [model for experiment in smaller.values() for model in experiment.trained]
        if not any(model.model_key in failures for model in trained):
            ensure(steps[whole.name], whole, smaller)
    if not failures:
        _drop_checkpoints(
            job.folder, [model for experiment in everything for model in (experiment, *experiment.trained)]
        )
    return failures


def _drop_checkpoints(folder: OutputFolder, experiments: Iterable[Experiment]) -> None:
    with folder.lock("runs"):  # Another job may be copying a fold from there.
        for experiment in experiments:
            if not experiment.is_shared:  # Other targets may still need it.
                remove(folder.checkpoints(experiment.model_key))


def _try_own_aggregator(experiment: Experiment, features: FeatureSet) -> None:
    network = experiment.settings.network
    if not network.code:
        return
    from wsi_pipeline.stages.aggregate.networks.own import try_contract

    has_coords = all(features.stores[slide].has_coords for slide in experiment.stamps)
    ignored = try_contract(network.code, network, experiment.features.width, has_coords)
    if ignored:  # They are a config file's, or another model's. A call that sets one in vain has been refused.
        warn(f"{network.code} takes no {listing(ignored)}, so that setting has no effect on it.")


def _warn_of_changes(step: TrainingStep) -> None:
    """Say what differs from the run that has this name now."""
    earlier = step.place.read_record(RunRecord)
    if not isinstance(earlier, TrainingRecord) or earlier.key == step.key:
        return
    experiment = step.experiment
    samples = experiment.cohort.samples
    now = Setup.of(
        settings=experiment.settings.recorded(),
        features=experiment.features.name,
        stamps=experiment.all_stamps,
        samples=samples,
        tested={split.name: [samples[index] for index in split.test] for split in experiment.splits},
    )
    for what, line in describe_differences(differences(Setup.of_record(earlier), now)).items():
        warn(f"The {what.lower()} of {step.name} differ from its last training's. {line}")


def _describe_failure(fold: FoldStep, outcome: Crash | OutOfMemory, features: FeatureSet) -> str:
    if isinstance(outcome, Crash):
        return (
            f"The worker training {fold.label} {outcome.cause}. Finished epochs are kept. "
            "If memory is short, lower --set train.memory_share and run the command again."
        )
    samples = fold.experiment.cohort.samples
    tiles = {sample.id: sum(features.tiles(slide) for slide in sample.slides) for sample in samples}
    largest = max(tiles, key=tiles.__getitem__)
    remedy = "lower --set train.memory_share" if outcome.device == "cpu" else "use --device cpu"
    return (
        f"{fold.label} ran out of memory on {outcome.device}, so {fold.experiment.name} has no result. The largest "
        f"bag is {largest}, with {tiles[largest]} tiles. Finished epochs are kept: run the command again with more "
        f"free memory, or {remedy}."
    )
