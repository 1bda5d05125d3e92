"""A run's tables and scores, on disk and on the terminal."""

from wsi_pipeline.files import write_atomic, write_record
from wsi_pipeline.stages.evaluate.results import all_scores, result_tables
from wsi_pipeline.stages.tables import write_csv
from wsi_pipeline.training.runs import Run


def write_results(run: Run) -> None:
    for name, rows in result_tables(run.task, run.predictions).items():
        write_atomic(run.path / f"{name}.csv", write_csv(rows))
    write_record(run.path / "metrics.json", all_scores(run.task, run.predictions))


def headline(run: Run) -> str:
    """Return the run's scores as lines for the terminal."""
    lines = []
    for name, metric in run.metrics()["metrics"].items():
        interval = " (95% CI {:.3f} to {:.3f})".format(*metric["ci95"]) if metric["ci95"] else ""
        lines.append(f"  {name:<18} " + ("undefined" if metric["mean"] is None else f"{metric['mean']:.3f}{interval}"))
    return "\n".join(lines)
