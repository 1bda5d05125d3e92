"""A run's charts, by the section of its report."""

from wsi_pipeline.models.model_records import SIGNATURES
from wsi_pipeline.models.runs import EMBEDDINGS, Run, folds_by_model
from wsi_pipeline.stages.evaluate.charts.common import learning_charts, result_charts, score_charts
from wsi_pipeline.stages.evaluate.charts.forest import forest_chart
from wsi_pipeline.stages.evaluate.drawing import Chart
from wsi_pipeline.stages.explain.cohort_map import cohort_maps
from wsi_pipeline.stages.tasks.catalogue import TASKS


def run_charts(run: Run) -> dict[str, list[Chart]]:
    record = run.record
    if record.kind == "embed":
        vectors = run.stored.array(EMBEDDINGS)["embeddings"]
        return {"maps": cohort_maps(vectors, record.samples, TASKS.get(record.task))}
    task, axis = run.task, f"{run.task.scoring.headline_title} (95% CI)"
    if record.kind == "screen":
        rows = sorted(record.table, key=lambda row: (row["score"] is None, -(row["score"] or 0)))
        return {
            "charts": [
                forest_chart("screen", "Screen", axis, rows, [r["target"] for r in rows], "score", task.scoring.chance)
            ]
        }
    if members := run.members():
        charts = task.presenting.comparison_charts(folds_by_model(members), record.classes)
        rows = [
            {n: row[n] for n in ("model", "mean", "ci_low", "ci_high")}
            for row in record.table
            if row["metric"] == task.scoring.headline
        ]
        estimates = [
            forest_chart(
                "comparison", "Models", axis, rows, [row["model"] for row in rows], "mean", task.scoring.chance
            )
        ]
    else:
        charts = result_charts(task, run.predictions)
        estimates = score_charts(task, run.predictions, run.scores().model_dump())
    histories, kept = (
        [p.history for p in record.parts if p.history],
        [p.best_epoch for p in record.parts if p.best_epoch],
    )
    learning = learning_charts(task.scoring.headline, histories, kept) if histories else []
    return {"estimates": estimates, "charts": charts, "learning": learning, "maps": _mean_feature_maps(run)}


def _mean_feature_maps(run: Run) -> list[Chart]:
    """Folds' own embeddings lie in different spaces, and have seen the labels. The features have not."""
    if SIGNATURES not in run.record.files or not run.record.samples:
        return []
    return cohort_maps(run.stored.array(SIGNATURES), run.record.samples, run.task)
