"""The score against the number of training patients."""

from collections.abc import Mapping, Sequence

import numpy as np

from wsi_pipeline.stages.common.task.scoring import ScoringPart
from wsi_pipeline.stages.evaluate.drawing import Chart, new_axes, with_legend
from wsi_pipeline.stages.evaluate.predictions import Row

COLUMNS = ("patients", "score", "ci_low", "ci_high")


def learning_curve_chart(scoring: ScoringPart, curves: Mapping[str, Sequence[Sequence[Row]]]) -> Chart:
    """Draw each model's curve in the band of its interval. A model has a curve for each seed, which are averaged."""
    axes = new_axes(
        "learning_curve", "Learning curve", "Training patients in a fold", f"{scoring.headline_title} (95% CI)"
    )
    lines = {}
    drawn = []
    for model, of_seeds in curves.items():
        rows = _mean_curve(of_seeds)
        patients, scores, low, high = (np.array([row[name] for row in rows], float) for name in COLUMNS)
        (lines[model],) = axes.plot(patients, scores, marker="o", markersize=4)
        axes.fill_between(patients, low, high, color=lines[model].get_color(), alpha=0.15, linewidth=0)
        drawn += [{"model": model} | row for row in rows]
    axes.axhline(scoring.chance, color="0.6", linestyle=":")
    axes.set_xlim(left=0)
    axes.locator_params("x", integer=True)
    chart = with_legend(axes, lines if len(lines) > 1 else {}, "best")
    chart.rows = drawn
    return chart


def _mean_curve(of_seeds: Sequence[Sequence[Row]]) -> list[Row]:
    points = [row for curve in of_seeds for row in curve]
    rows = []
    for share in sorted({point["share"] for point in points}):
        row: Row = {"share": share}
        for name in COLUMNS:
            values = [point[name] for point in points if point["share"] == share and point[name] is not None]
            row[name] = float(np.mean(values)) if values else None
        rows.append(row)
    return rows
