"""Several models on the same folds, in one table."""

from collections.abc import Mapping, Sequence

from wsi_pipeline.stages.common.task.scoring import Scored, Scorer
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.scores.intervals import adjusted, paired_difference, summarise


def comparison_rows(task: Scorer, folds: Mapping[str, Sequence[Scored]], inflation: float) -> list[Row]:
    """The first model is the reference. It is fixed before any score is seen, which keeps the intervals valid."""
    reference, rows = next(iter(folds)), list[Row]()
    for model, scored in folds.items():
        differences = (
            {} if model == reference else paired_difference(task, scored, folds[reference], inflation=inflation)
        )
        for metric, summary in summarise(task, scored, inflation=inflation).items():
            paired = differences.get(metric, {})
            row: Row = {"model": model, "metric": metric, "mean": summary["mean"], "std": summary["std"]}
            row |= dict(zip(("ci_low", "ci_high"), summary["ci95"] or (None, None), strict=True))
            row |= {"reference": reference, "difference": paired.get("mean")}
            row |= dict(
                zip(("difference_ci_low", "difference_ci_high"), paired.get("ci95") or (None, None), strict=True)
            )
            rows.append(row | {"p": paired.get("p")})
    for name in {row["metric"] for row in rows}:
        own = [row for row in rows if row["metric"] == name]
        for row, p in zip(own, adjusted([row["p"] for row in own], "holm"), strict=True):
            row["p_adjusted"] = p
    return rows


def comparison_cells(row: Row) -> list[str]:
    def with_interval(value: str, prefix: str, sign: str) -> str:
        low, high = row[f"{prefix}ci_low"], row[f"{prefix}ci_high"]
        interval = "" if low is None else f" ({low:{sign}.3f} to {high:{sign}.3f})"
        return "" if row[value] is None else f"{row[value]:{sign}.3f}{interval}"

    p = row.get("p_adjusted", row["p"])  # Format 1 did not adjust them.
    return [
        row["model"],
        with_interval("mean", "", "") or "undefined",
        with_interval("difference", "difference_", "+"),
        "" if p is None else f"{p:.3f}" if p >= 0.001 else "< 0.001",
    ]
