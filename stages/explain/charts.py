"""Charts of the two experiments on attention: retention, and agreement with marked regions."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from wsi_pipeline.stages.evaluate.drawing import COLOURS, Chart, short, with_legend
from wsi_pipeline.stages.evaluate.predictions import Row


def retention_chart(rows: Sequence[Row], metric: str) -> Chart:
    """Draw a metric against the share of tiles kept. Several models get a panel for each strategy."""
    if len(_grouped(rows, "model")) == 1:
        figure = Chart(figsize=(4.6, 3.8), layout="constrained")
        _draw_retention(figure.subplots(), "Predicting from part of the tiles", _grouped(rows, "strategy"), metric)
        return figure
    by_strategy = _grouped(rows, "strategy")
    figure = Chart(figsize=(12.6, 3.8), layout="constrained")
    panels = figure.subplots(1, len(by_strategy), sharey=True, squeeze=False)[0]
    for axes, (strategy, own_rows) in zip(panels, by_strategy.items(), strict=True):
        _draw_retention(axes, f"Keeping the {strategy} tiles", _grouped(own_rows, "model"), metric)
    return figure


def _draw_retention(axes: Axes, title: str, series: dict[str, list[Row]], metric: str) -> None:
    axes.set_prop_cycle(color=COLOURS)
    lines = {}
    for name, rows in series.items():
        shares = [row["share"] for row in rows]
        scores = np.array([row[metric] for row in rows], float)  # None becomes NaN, a gap in the line.
        (lines[name],) = axes.plot(shares, scores, marker="o")
    axes.set(xscale="log", xlabel="Share of tiles kept", ylabel=metric)
    axes.set_title(title, fontsize=11)
    axes.xaxis.set_major_formatter("{x:.0%}")
    with_legend(axes, lines, "best")


def annotation_chart(rows: Sequence[Row]) -> Chart:
    """Draw the sizes of the marked regions, and each model's attention inside them. A row is of a model and a slide."""
    by_model = _grouped(rows, "model")
    figure = Chart(figsize=(9.2, 3.8), layout="constrained")
    sizes, ranks = figure.subplots(1, 2)

    slides = next(iter(by_model.values()))
    sizes.hist([100 * row["share_of_tiles"] for row in slides], bins=20)
    sizes.set(title="Size of the marked regions", xlabel="% of the slide's tiles", ylabel="Slides")
    sizes.locator_params("y", integer=True)

    positions = range(len(by_model))
    means = [np.mean([row["mean_percentile"] for row in own_rows]) for own_rows in by_model.values()]
    ranks.bar_label(ranks.barh(positions, means, height=0.6), fmt="%.1f", padding=3)
    ranks.set_yticks(positions, [short(model) for model in by_model], parse_math=False)
    ranks.axvline(50, color="0.3", linestyle=":")
    ranks.set(title="Attention inside them", xlabel="Mean percentile; 50 is chance")
    ranks.set(xlim=(0, 108), ylim=(len(by_model), -1))
    return figure


def _grouped(rows: Sequence[Row], column: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[column]].append(row)
    return groups
