"""What a public function gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wsi_pipeline.features.slide_work import SlideWork
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.models.run_list import ensure_summary
from wsi_pipeline.models.run_records import CalibrationRecord, RepeatedRecord, SelectRecord
from wsi_pipeline.models.runs import Run, ScoredRun
from wsi_pipeline.models.training.running import Training
from wsi_pipeline.reports.report import ensure_report
from wsi_pipeline.reports.summary import print_summary
from wsi_pipeline.runner.job import Counts, Job
from wsi_pipeline.stages.common.errors import PipelineError, UsageError
from wsi_pipeline.stages.evaluate.recalibration import calibration_metrics
from wsi_pipeline.stages.evaluate.results import prediction_table

if TYPE_CHECKING:
    import pandas


@dataclass
class Result:
    """What a job made.

    Attributes:
        out: The output folder.
        slides: The state of every slide that the job was given.
        features: The folders of its feature sets.
        runs: The folders of its runs. A comparison or a screen comes before the runs that it sums up.
        metrics: The scores of the first run that has any, from its metrics.json.
        counts: How much was computed, cached or failed, for "slides", "folds" and each other kind of work.
    """

    out: Path
    slides: list[SlideState] = field(default_factory=list)
    features: list[Path] = field(default_factory=list)
    runs: list[Path] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, Counts] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._predicted: list[ScoredRun] = []  # These very runs, whichever has their names later.

    @classmethod
    def of_slides(cls, work: SlideWork, job: Job) -> "Result":
        """Return the result of a job's work on its slides, to which runs can be added."""
        features = [work.folder.feature_set(name) for name in work.feature_sets]
        return cls(work.folder.root, slides=list(work.states.values()), features=features, counts=job.counts)

    @property
    def predictions(self) -> "pandas.DataFrame":
        """The rows of predictions.csv. Where a job made several runs, a first column `run` tells them apart."""
        import pandas

        if not self._predicted:
            raise UsageError("This job made no predictions. `train`, `compare`, `predict` and `run` with labels do.")
        rows = []
        for run in self._predicted:
            name = {"run": run.name} if len(self._predicted) > 1 else {}
            rows += [name | row for row in prediction_table(run.task, run.predictions)]
        return pandas.DataFrame(rows)

    @property
    def failed(self) -> dict[str, str]:
        """Why each failed slide failed. A job raises nothing for these: the other slides are done."""
        return {slide.id: slide.message for slide in self.slides if slide.status == "failed"}


def announce(result: Result, run: Run, members: Sequence[ScoredRun] = ()) -> None:
    """Add a run, and those that it sums up, to the result, and show it in the terminal."""
    result.runs += [run.path, *(member.path for member in members)]
    result._predicted += members
    for finished in (run, *members):
        ensure_summary(finished)
    if isinstance(run, ScoredRun):
        result._predicted.append(run)
        result.metrics = result.metrics or run.scores().metrics
    elif isinstance(run.record, RepeatedRecord):
        result.metrics = result.metrics or run.scores().metrics
    elif isinstance(run.record, CalibrationRecord):
        result.metrics = calibration_metrics(run.record.table)
    elif isinstance(run.record, SelectRecord):
        result.metrics = run.record.metrics
    print_summary(run)


def announce_training(result: Result, *trainings: Training) -> None:
    """Write the trainings' reports, and add their runs to the result. Then raise their failures, if they had any."""
    for training in trainings:
        _report_training(result, training)
    failures = [failure for training in trainings for failure in training.failures.values()]
    if failures:
        raise PipelineError("\n".join(failures))


def _report_training(result: Result, training: Training) -> None:
    summary = training.summary
    comparison = summary.run.record.table if summary and summary.run.record.kind == "compare" else ()
    for trained in training.runs.values():
        ensure_report(trained.run, trained.account, comparison)
    runs = [trained.run for trained in training.runs.values()]
    if summary:
        ensure_report(summary.run, summary.account)
        announce(result, summary.run, runs)
    else:
        for run in runs:
            announce(result, run)
