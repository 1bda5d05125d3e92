"""Kaplan–Meier curves of the risk groups, over their numbers at risk."""

from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator
from scipy.stats import CensoredData, ecdf

from wsi_pipeline.stages.evaluate.drawing import Chart, new_axes, with_legend
from wsi_pipeline.stages.tasks.survival.risks import log_rank


def kaplan_meier_chart(times: np.ndarray, events: np.ndarray, high: np.ndarray, inflation: float = 1.0) -> Chart:
    """Draw the patients at `high` risk and the others. `inflation` corrects the log-rank test for cross-validation."""
    p = log_rank(times, events, high, inflation)
    test = "corrected log-rank" if inflation > 1 else "log-rank"
    result = "undefined" if p is None else f"= {p:.2g}"
    axes = new_axes("kaplan_meier", f"Kaplan–Meier, {test} p {result}", "Time", "No event")
    ticks = [tick for tick in MaxNLocator(6).tick_values(0, times.max() or 1) if 0 <= tick <= times.max()]
    lines = {}
    rows = []

    def below(text: str, x: float, line: int, **style: Any) -> None:
        axes.annotate(
            text, (x, 0), (0, -40 - 11 * line), ("data", "axes fraction"), "offset points", fontsize=8, **style
        )

    below("Number at risk", 0, 0)
    for number, (name, group) in enumerate((("low", ~high), ("high", high)), 1):
        if group.any():
            curve = ecdf(CensoredData.right_censored(times[group], ~events[group])).sf
            (line,) = axes.step(np.r_[0, curve.quantiles], np.r_[1, curve.probabilities], where="post")
            censored = times[group & ~events]
            axes.plot(censored, curve.evaluate(censored), "|", color=line.get_color())
            lines[f"{name} risk, n = {group.sum()}, {events[group].sum()} events"] = line
            for tick in ticks:
                below(str((times[group] >= tick).sum()), tick, number, ha="center", color=line.get_color())
            for time in np.unique(np.r_[ticks, curve.quantiles]).tolist():
                at_risk = int((times[group] >= time).sum())
                survival = float(curve.evaluate(time))
                rows.append({"group": name, "time": time, "survival": survival, "at_risk": at_risk, "log_rank_p": p})
    axes.set(ylim=(-0.02, 1.02), xticks=ticks)
    chart = with_legend(axes, lines, "best")
    chart.rows = rows
    return chart
