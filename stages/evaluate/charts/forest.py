"""Estimates with their intervals, a row each: adjusted effects, a screen, subgroups or models."""

from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from wsi_pipeline.stages.evaluate.drawing import Chart, figure_of, new_axes, short
from wsi_pipeline.stages.evaluate.predictions import Row

INK = "#1f77b4"


def forest_chart(
    name: str,
    title: str,
    axis: str,
    rows: Sequence[Row],
    labels: Sequence[str],
    value: str,
    null: float,
    log: bool = False,
) -> Chart:
    """Draw each row's `value` between its `ci_low` and `ci_high`, with its `q` or `p` beside it if it has one.

    `null` is the value that means no effect, and `log` asks for a logarithmic axis.
    """
    axes = new_axes(name, title, axis, "")
    for place, row in enumerate(rows):
        if row[value] is not None:
            axes.plot(row[value], place, "s", color=INK, markersize=5)
            if row["ci_low"] is not None:
                axes.plot([row["ci_low"], row["ci_high"]], [place, place], color=INK)
    notes = [_note(row, value) for row in rows]
    axes.axvline(null, color="0.6", linestyle=":")
    if log:
        axes.set_xscale("log")
        wide = np.ptp(np.log10(axes.get_xlim())) > 2
        axes.xaxis.set(
            major_locator=LogLocator(subs=(1,) if wide else (1, 1.5, 2, 3, 5)), minor_formatter=NullFormatter()
        )
        axes.xaxis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:g}"))
    for side, texts in ((axes, list(map(short, labels))), (axes.twinx(), notes)):
        side.set_yticks(range(len(rows)), texts, parse_math=False, fontsize=9)
        side.set_ylim(len(rows) - 0.5, -0.5)
        side.tick_params("y", length=0)
        side.spines[["top", "left", "right"]].set_visible(False)
    chart = figure_of(axes)
    chart.set_size_inches(7.2, 1.1 + 0.32 * len(rows))
    chart.set_layout_engine("constrained", w_pad=0.2)  # An SVG is shown in whatever font the reader has.
    chart.rows = list(rows)
    return chart


def _note(row: Row, value: str) -> str:
    if row[value] is None:
        return short(row.get("note") or "not estimated")
    note = f"{row[value]:.2f}"
    if row["ci_low"] is not None:
        note += f" ({row['ci_low']:.2f} to {row['ci_high']:.2f})"
    test = "q" if "q" in row else "p"
    if row.get(test) is not None:
        note += f", {test} < 0.001" if row[test] < 0.001 else f", {test} = {row[test]:.3f}"
    return note
