"""What a job gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wsi_pipeline.inputs.runs import EMBEDDINGS, Run
from wsi_pipeline.runner.console import say, shown, table
from wsi_pipeline.stages.errors import UsageError
from wsi_pipeline.stages.evaluate.comparison import comparison_cells
from wsi_pipeline.stages.evaluate.results import prediction_rows
from wsi_pipeline.steps.slide_state import SlideState

if TYPE_CHECKING:
    import pandas


@dataclass
class Result:
    """`features` and `runs` are folders. `metrics` is that of the first run's metrics.json."""

    out: Path
    slides: list[SlideState] = field(default_factory=list)
    features: list[Path] = field(default_factory=list)
    runs: list[Path] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._predicted: list[Run] = []  # These very runs, whichever has their names later.

    @property
    def predictions(self) -> "pandas.DataFrame":
        """The rows of predictions.csv. Where a job made several runs, a first column `run` tells them apart."""
        import pandas

        if not self._predicted:
            raise UsageError("This job made no predictions. `train`, `compare`, `predict` and `run` with labels do.")
        named = [({"run": run.name} if len(self._predicted) > 1 else {}, run) for run in self._predicted]
        return pandas.DataFrame(
            [name | row for name, run in named for row in prediction_rows(run.task, run.predictions)]
        )

    @property
    def failed(self) -> dict[str, str]:
        """Why each failed slide failed. A job raises nothing for these: the other slides are done."""
        return {slide.id: slide.message for slide in self.slides if slide.status == "failed"}


def announce(result: Result, run: Run) -> None:
    """Add a run to the result, and show its scores and where its files are."""
    metrics = run.scores().metrics
    result.runs.append(path := run.path)
    result._predicted += [each for runs in run.members().values() for each in runs] or [run] * bool(run.record.parts)
    result.metrics = result.metrics or metrics
    if run.record.members:
        headline = run.task.headline
        rows = [comparison_cells(row) for row in run.record.table if row["metric"] == headline]
        print(table(["model", f"{headline} (95% CI)", f"minus {rows[0][0]} (95% CI)", "p"], rows))
    elif metrics:
        say(f"{run.name}, on {run.record.unseen}:")
        for name, metric in metrics.items():
            interval = " (95% CI {:.3f} to {:.3f})".format(*metric["ci95"]) if metric["ci95"] else ""
            say(f"  {name:<18} " + ("undefined" if metric["mean"] is None else f"{metric['mean']:.3f}{interval}"))
    files = {"compare": ["comparison.csv"], "embed": [EMBEDDINGS]}.get(run.record.kind, ["predictions.csv", "model"])
    say("Results:" + "".join(f"\n  {shown(path / name)}" for name in (*files, "report.html")))
