"""The training that `train`, `run`, `compare` and screens share."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from wsi_pipeline.commands.result import Result
from wsi_pipeline.features.feature_set import FeatureSet, open_set
from wsi_pipeline.features.roster import claim_for_training
from wsi_pipeline.features.set_choice import choose_set
from wsi_pipeline.features.steps.slide_state import SlideState, left_behind
from wsi_pipeline.models.run_records import Account, RunRecord, TrainingRecord
from wsi_pipeline.models.run_step import account_of
from wsi_pipeline.models.runs import FINAL, ScoredRun
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.models.training.final import FinalStep, on_all_patients
from wsi_pipeline.models.training.fold import FoldStep, OutOfMemory
from wsi_pipeline.models.training.merged_fold import fold_steps
from wsi_pipeline.models.training.training_run import TrainingStep
from wsi_pipeline.reports.report import ensure_report
from wsi_pipeline.runner.console import ProgressDisplay, say, warn
from wsi_pipeline.runner.files import remove
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job import Job
from wsi_pipeline.runner.step import adopt, ensure
from wsi_pipeline.runner.workers.worker import Crash
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import PipelineError, listing


class Trained(NamedTuple):
    run: ScoredRun
    account: Account


def stored_features(job: Job, settings: Settings) -> tuple[Result, FeatureSet, list[SlideState]]:
    """Open the set that a call means, with the states of the slides that it lacks."""
    name = choose_set(job.folder, settings.features, settings)
    features = open_set(job.folder, name, named=name == settings.features)
    claim_for_training(job.folder, name)
    result = Result(job.folder.root, features=[job.folder.feature_set(name)])
    return result, features, left_behind(job.folder, name, list(features.stores))


def folds_left(folder: OutputFolder, experiments: Iterable[Experiment]) -> list[FoldStep]:
    folds = (fold for each in experiments for step in fold_steps(folder, each) for fold in step.left())
    return list({fold.subject: fold for fold in folds}.values())


def train_all(
    job: Job,
    experiments: Sequence[Experiment],
    features: FeatureSet,
    states: Sequence[SlideState],
    reports: bool = True,
) -> tuple[dict[str, Trained], list[str]]:
    """Return the runs that were finished, and why the others were not. One model's failure stops no other."""
    steps, trained = [TrainingStep(job.folder, each.name, each.key, each) for each in experiments], {}
    for step in steps:
        _tell_changes(step)
    cached = {step.name: adopt(step) for step in steps}
    failures = _train_folds(job, experiments, [each for each in experiments if not cached[each.name]], features)
    for step, experiment in zip(steps, experiments, strict=True):
        if not cached[step.name] and any(each.model_key in failures for each in experiment.trained):
            continue
        account = account_of(features.stores, states, experiment.cohort, experiment.warnings)
        stored = cached[step.name] or ensure(step, features, account)
        trained[step.name] = Trained(run := ScoredRun(job.folder, stored, experiment.settings.network.code), account)
        _drop_checkpoints(job.folder, [experiment])
        if reports:
            ensure_report(run, account)
        if experiment.settings.final:
            failures |= _fit_final(job, run, experiment, features)
    return trained, list(failures.values())


def _train_folds(
    job: Job, asked: Sequence[Experiment], unfinished: Sequence[Experiment], features: FeatureSet, title: str = "Folds"
) -> dict[str, str]:
    """Return why models failed, by their keys."""
    folds, failures, failed = folds_left(job.folder, unfinished), dict[str, str](), 0
    for experiment in {fold.experiment.model_key: fold.experiment for fold in folds}.values():
        _try_own_aggregator(experiment, features)
    with ProgressDisplay(title, len(folds)) as display:
        for fold, outcome in job.engines.share(folds, display.event):
            if went_wrong := isinstance(outcome, Crash | OutOfMemory):
                failures.setdefault(fold.experiment.model_key, _failure(fold, outcome, features))
                failed += 1
            display.finish(fold.label, "failed" if went_wrong else outcome, went_wrong)
    total = sum({each.model_key: len(each.splits) for experiment in asked for each in experiment.trained}.values())
    say(f"{title}: {len(folds) - failed} computed, {total - len(folds)} cached{f', {failed} failed' * bool(failed)}.")
    return failures


def _fit_final(job: Job, run: ScoredRun, experiment: Experiment, features: FeatureSet) -> dict[str, str]:
    if adopt(step := FinalStep(job.folder, run, FINAL, "")):
        return {}
    candidates = experiment.trained  # `clean` may have removed their folds, which know the best epochs.
    if folds_left(job.folder, candidates) and (failures := _train_folds(job, candidates, candidates, features)):
        return failures
    final = on_all_patients(job.folder, experiment)
    if not (failures := _train_folds(job, [final], [final], features, "Final model")):
        ensure(step, experiment, final)
        _drop_checkpoints(job.folder, [final, *final.trained])
    return failures


def _drop_checkpoints(folder: OutputFolder, experiments: Iterable[Experiment]) -> None:
    with folder.lock("runs"):  # Another job may be copying a fold from there.
        for experiment in experiments:
            remove(folder.checkpoints(experiment.model_key))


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
    if isinstance(earlier := step.place.read_record(RunRecord), TrainingRecord):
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
