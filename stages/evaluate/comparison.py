"""Several models on the same folds, in one table."""

from collections.abc import Mapping, Sequence

from wsi_pipeline.stages.evaluate.metrics import Scored, ScoringTask, paired_difference, summarise
from wsi_pipeline.stages.evaluate.predictions import Row


def comparison_rows(task: ScoringTask, folds: Mapping[str, Sequence[Scored]]) -> list[Row]:
    """The first model is the reference. It is fixed before any score is seen, which keeps the intervals valid."""
    reference, rows = next(iter(folds)), []
    for model, scored in folds.items():
        differences = {} if model == reference else paired_difference(task, scored, folds[reference])
        for metric, summary in summarise(task, scored).items():
            paired = differences.get(metric, {})
            row = {"model": model, "metric": metric, "mean": summary["mean"], "std": summary["std"]}
            row |= dict(zip(("ci_low", "ci_high"), summary["ci95"] or (None, None), strict=True))
            row |= {"reference": reference, "difference": paired.get("mean")}
            row |= dict(
                zip(("difference_ci_low", "difference_ci_high"), paired.get("ci95") or (None, None), strict=True)
            )
            rows.append(row | {"p": paired.get("p")})
    return rows


def comparison_cells(row: Row) -> list[str]:
    def with_interval(value: str, prefix: str, sign: str) -> str:
        low, high = row[f"{prefix}ci_low"], row[f"{prefix}ci_high"]
        interval = "" if low is None else f" ({low:{sign}.3f} to {high:{sign}.3f})"
        return "" if row[value] is None else f"{row[value]:{sign}.3f}{interval}"

    p = "" if row["p"] is None else f"{row['p']:.3f}"
    return [
        row["model"],
        with_interval("mean", "", "") or "undefined",
        with_interval("difference", "difference_", "+"),
        p,
    ]
