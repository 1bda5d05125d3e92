"""Kaplan–Meier curves of the risk groups."""

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import CensoredData, ecdf

from wsi_pipeline.stages.evaluate.drawing import new_axes, with_legend
from wsi_pipeline.stages.tasks.survival.risks import log_rank


def kaplan_meier_chart(times: np.ndarray, events: np.ndarray, high: np.ndarray) -> Figure:
    p = log_rank(times, events, high)
    axes, lines = (
        new_axes(f"Kaplan–Meier, log-rank p {'undefined' if p is None else f'= {p:.2g}'}", "Time", "No event"),
        {},
    )
    for name, group in (("low", ~high), ("high", high)):
        if group.any():
            curve = ecdf(CensoredData.right_censored(times[group], ~events[group])).sf
            (line,) = axes.step(np.r_[0, curve.quantiles], np.r_[1, curve.probabilities], where="post")
            censored = times[group & ~events]
            axes.plot(censored, curve.evaluate(censored), "|", color=line.get_color())
            lines[f"{name} risk, n = {group.sum()}, {events[group].sum()} events"] = line
    axes.set(ylim=(-0.02, 1.02))
    return with_legend(axes, lines, "best")
