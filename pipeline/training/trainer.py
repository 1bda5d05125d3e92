"""Training experiments' folds on the job's workers, and publishing their runs."""

from collections.abc import Sequence

from wsi_pipeline.console import ProgressDisplay, say
from wsi_pipeline.engines.engine import Engines
from wsi_pipeline.engines.worker import Crash
from wsi_pipeline.files import Record, remove, write_record
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.slidework.state import SlideState
from wsi_pipeline.stages.errors import PipelineError
from wsi_pipeline.training.assembly import assemble
from wsi_pipeline.training.experiment import Experiment
from wsi_pipeline.training.feature_sets import FeatureSet
from wsi_pipeline.training.flow import cohort_flow
from wsi_pipeline.training.fold_files import fold_is_done, trained_run
from wsi_pipeline.training.fold_task import FoldTask
from wsi_pipeline.training.results import write_results
from wsi_pipeline.training.runs import Run, cached_run, publishing


def folds_left(folder: OutputFolder, experiments: Sequence[Experiment]) -> list[FoldTask]:
    distinct = {experiment.model_key: experiment for experiment in experiments}
    return [
        FoldTask(folder, experiment, fold)
        for key, experiment in distinct.items()
        if not trained_run(folder, key, len(experiment.splits))
        for fold in range(len(experiment.splits))
        if not fold_is_done(folder.checkpoints(key), fold)
    ]


def train_experiments(
    folder: OutputFolder,
    experiments: Sequence[Experiment],
    features: FeatureSet,
    states: Sequence[SlideState],
    engines: Engines,
) -> list[Run]:
    if tasks := folds_left(folder, experiments):
        with ProgressDisplay("Folds", len(tasks)) as display:
            for task, outcome in engines.share(tasks, display.event):
                if isinstance(outcome, Crash):
                    raise PipelineError(
                        f"The worker training {task.label} {outcome.cause}. Finished epochs are kept. "
                        "If memory is short, lower --set train.memory_share and run the command again."
                    )
                display.finish(task.label, outcome)
    total = sum(len(experiment.splits) for experiment in experiments)
    say(f"Folds: {len(tasks)} computed, {total - len(tasks)} cached.")
    return [_publish(folder, experiment, features, states) for experiment in experiments]


def finish_run(folder: OutputFolder, run: Run) -> None:
    from wsi_pipeline.reporting.report import write_report

    write_results(run)
    write_report(folder, run)


def update_account(folder: OutputFolder, run: Run, account: Record) -> None:
    """Bring a cached run's report up to date with slides that failed or went unlabelled since."""
    if any(run.record[name] != value for name, value in account.items()):
        run.record.update(account)
        finish_run(folder, run)
        write_record(run.path / "run.json", run.record, indent=None)


def _publish(folder: OutputFolder, experiment: Experiment, features: FeatureSet, states: Sequence[SlideState]) -> Run:
    name, model_key = experiment.name, experiment.model_key
    account = {"flow": cohort_flow(features.stores, states, experiment.cohort), "warnings": list(experiment.warnings)}
    with folder.lock("runs"):
        if run := cached_run(folder, name, experiment.key):
            update_account(folder, run, account)
        else:
            source = trained_run(folder, model_key, len(experiment.splits)) or folder.checkpoints(model_key)
            record = {"kind": "train", "key": experiment.key, "model_key": model_key, **account}
            with publishing(folder, name, record) as staged:
                assemble(staged, experiment, features, source)
                finish_run(folder, staged)
            run = Run(folder.run(name), record)
        remove(folder.checkpoints(model_key))
    return run
