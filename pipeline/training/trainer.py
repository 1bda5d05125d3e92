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
from wsi_pipeline.training.fold_task import FoldTask, OutOfMemory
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
) -> tuple[list[Run], list[str]]:
    """Return the runs that were finished, and why the others were not. One model's failure stops no other."""
    failures: dict[str, str] = {}
    computed = 0
    if tasks := folds_left(folder, experiments):
        with ProgressDisplay("Folds", len(tasks)) as display:
            for task, outcome in engines.share(tasks, display.event):
                if isinstance(outcome, Crash | OutOfMemory):
                    failures.setdefault(task.experiment.model_key, _failure(task, outcome, features))
                    display.finish(task.label, "failed", failed=True)
                else:
                    computed += 1
                    display.finish(task.label, outcome)
    total, failed = sum(len(experiment.splits) for experiment in experiments), len(tasks) - computed
    say(f"Folds: {computed} computed, {total - len(tasks)} cached{f', {failed} failed' if failed else ''}.")
    finished = [experiment for experiment in experiments if experiment.model_key not in failures]
    return [_publish(folder, experiment, features, states) for experiment in finished], list(failures.values())


def raise_failures(failures: Sequence[str]) -> None:
    if failures:
        raise PipelineError("\n".join(failures))


def _failure(task: FoldTask, outcome: Crash | OutOfMemory, features: FeatureSet) -> str:
    if isinstance(outcome, Crash):
        return (
            f"The worker training {task.label} {outcome.cause}. Finished epochs are kept. "
            "If memory is short, lower --set train.memory_share and run the command again."
        )
    tiles, name = max(
        (sum(features.stores[slide]["tiles"] for slide in sample.slides), sample.id)
        for sample in task.experiment.cohort.samples
    )
    remedy = "lower --set train.memory_share" if outcome.device == "cpu" else "use --device cpu"
    return (
        f"{task.label} ran out of memory on {outcome.device}, so {task.experiment.name} has no result. The largest "
        f"bag is {name}, with {tiles} tiles. Finished epochs are kept: run the command again with more free memory, "
        f"or {remedy}."
    )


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
