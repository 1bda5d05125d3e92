"""Several models on the same folds, in one table."""

from collections.abc import Mapping, Sequence

from wsi_pipeline.stages.common.task.scoring import Scored, Scorer
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.scores.intervals import adjusted, interval_cells, paired_difference, summarise


def comparison_rows(scorer: Scorer, folds: Mapping[str, Sequence[Scored]], inflation: float) -> list[Row]:
    """Return a row for each model and metric, given each model's `folds`.

    The first model is the reference. It is fixed before any score is seen, which keeps the intervals valid.
    """
    reference = next(iter(folds))
    rows: list[Row] = []
    for model, scored in folds.items():
        differences = {}
        if model != reference:
            differences = paired_difference(scorer, scored, folds[reference], inflation=inflation)
        for metric, summary in summarise(scorer, scored, inflation=inflation).items():
            difference = differences.get(metric, {})
            rows.append(
                {
                    "model": model,
                    "metric": metric,
                    "mean": summary["mean"],
                    "std": summary["std"],
                    **interval_cells(summary["ci95"]),
                    "reference": reference,
                    "difference": difference.get("mean"),
                    **interval_cells(difference.get("ci95"), prefix="difference_"),
                    "p": difference.get("p"),
                }
            )
    for metric in {row["metric"] for row in rows}:
        of_metric = [row for row in rows if row["metric"] == metric]
        for row, p in zip(of_metric, adjusted([row["p"] for row in of_metric], "holm"), strict=True):
            row["p_adjusted"] = p
    return rows


def comparison_cells(row: Row) -> list[str]:
    """Return a row as text: the model, its score, its difference from the reference, and the adjusted p."""
    return [
        row["model"],
        with_interval(row["mean"], row["ci_low"], row["ci_high"], ".3f") or "undefined",
        with_interval(row["difference"], row["difference_ci_low"], row["difference_ci_high"], "+.3f"),
        _p_text(row["p_adjusted"]),
    ]


def with_interval(value: float | None, low: float | None, high: float | None, form: str) -> str:
    """Write a number and its interval in a format such as ".3f"."""
    if value is None:
        return ""
    if low is None:
        return f"{value:{form}}"
    return f"{value:{form}} ({low:{form}} to {high:{form}})"


def _p_text(p: float | None) -> str:
    if p is None:
        return ""
    return f"{p:.3f}" if p >= 0.001 else "< 0.001"
