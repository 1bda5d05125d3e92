"""What a job gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.models.derived import derived_place
from wsi_pipeline.models.run_records import ComparisonRecord, Derived, ScreenRecord
from wsi_pipeline.models.runs import CANDIDATES, EMBEDDINGS, FINAL, Run, ScoredRun
from wsi_pipeline.runner.console import say, shown, table
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.evaluate.choosing import used_text
from wsi_pipeline.stages.evaluate.comparison import comparison_cells
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.results import prediction_rows

if TYPE_CHECKING:
    import pandas

LISTED = ("comparison.csv", "screen.csv", EMBEDDINGS, "predictions.csv", "effects.csv", CANDIDATES)


@dataclass
class Result:
    """`features` and `runs` are folders. `metrics` is that of the first run's metrics.json."""

    out: Path
    slides: list[SlideState] = field(default_factory=list)
    features: list[Path] = field(default_factory=list)
    runs: list[Path] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._predicted: list[ScoredRun] = []  # These very runs, whichever has their names later.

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


def announce(result: Result, run: Run, members: Sequence[ScoredRun] = ()) -> None:
    """Add a run, and those that it sums up, to the result. Show its scores and where its files are."""
    record = run.record
    result.runs += [run.path, *(member.path for member in members)]
    result._predicted += members
    files = [name for name in LISTED if name in record.files]
    if isinstance(record, ComparisonRecord):
        headline = run.task.scoring.headline
        rows = [comparison_cells(row) for row in record.table if row["metric"] == headline]
        print(table(["model", f"{headline} (95% CI)", f"minus {rows[0][0]} (95% CI)", "p, adjusted"], rows))
    elif isinstance(record, ScreenRecord):
        rows = [_screen_cells(row) for row in record.table]
        print(table(["target", "patients", f"{run.task.scoring.headline} (95% CI)", "p", "q", ""], rows))
    elif isinstance(run, ScoredRun):
        result._predicted.append(run)
        result.metrics = result.metrics or run.scores().metrics
        _say_scores(run)
        if "model/model.json" in record.files:
            files.append("model")
        if derived_place(run, FINAL).read_record(Derived):
            files.append(FINAL)
    say("Results:" + "".join(f"\n  {shown(run.path / name)}" for name in (*files, "report.html")))


def _say_scores(run: ScoredRun) -> None:
    scores = run.scores().model_dump()
    headline = run.task.scoring.headline
    if scores["metrics"]:
        say(f"{run.name}, on {run.record.unseen}:")
    for name, metric in scores["metrics"].items():
        say(f"  {name:<18} {_estimate(metric['mean'], metric['ci95'])}")
    for source, metrics in scores.get("parts", {}).items():
        alone = metrics[headline]
        gain = scores["gain"][f"over_{source}"][headline]
        gained = _estimate(gain["mean"], gain["ci95"]) + ("" if gain["p"] is None else f", p = {gain['p']:.2g}")
        say(f"  {source + ' alone':<18} {_estimate(alone['mean'], alone['ci95'])}; both gain {gained}")
    for part in run.record.parts:
        if part.candidates:
            say(f"Fold {part.name} uses {used_text(part.candidates)}.")


def _estimate(mean: float | None, interval: Sequence[float] | None) -> str:
    around = " (95% CI {:.3f} to {:.3f})".format(*interval) if interval else ""
    return "undefined" if mean is None else f"{mean:.3f}{around}"


def _screen_cells(row: Row) -> list[str]:
    interval = None if row["ci_low"] is None else (row["ci_low"], row["ci_high"])
    score = "" if row["score"] is None else _estimate(row["score"], interval).replace("95% CI ", "")
    tests = ["" if row[name] is None else f"{row[name]:.2g}" for name in ("p", "q")]
    return [row["target"], str(row["patients"] or ""), score, *tests, row["note"] or ""]
