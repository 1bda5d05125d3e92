"""Charts of the experiments on attention."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.evaluate.drawing import COLOURS, Chart, short, with_legend
from wsi_pipeline.stages.evaluate.predictions import Row


def retention_chart(rows: Sequence[Row], metric: str) -> Chart:
    """Draw score against the share of tiles kept: a line a strategy, or with several models a panel a strategy."""
    several = len({row["model"] for row in rows}) > 1
    figure = Chart(figsize=(12.6 if several else 4.6, 3.8), layout="constrained")
    panels = list(dict.fromkeys(row["strategy"] for row in rows)) if several else [None]
    for axes, strategy in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True):
        points: dict[str, list[tuple[float, float]]] = {}
        for row in rows:
            if strategy in (None, row["strategy"]):
                score = np.nan if row[metric] is None else row[metric]
                points.setdefault(row["model"] if several else row["strategy"], []).append((row["share"], score))
        axes.set_prop_cycle(color=COLOURS)
        lines = {name: axes.plot(*zip(*line, strict=True), marker="o")[0] for name, line in points.items()}
        axes.set(xscale="log", xlabel="Share of tiles kept", ylabel=metric)
        axes.set_title(f"Keeping the {strategy} tiles" if several else "Predicting from part of the tiles", fontsize=11)
        axes.xaxis.set_major_formatter("{x:.0%}")
        with_legend(axes, lines, "best")
    return figure


def annotation_chart(rows: Sequence[Row]) -> Chart:
    figure, models = Chart(figsize=(9.2, 3.8), layout="constrained"), list(dict.fromkeys(row["model"] for row in rows))
    sizes, ranks = figure.subplots(1, 2)
    sizes.hist([100 * row["share_of_tiles"] for row in rows if row["model"] == models[0]], 20)
    sizes.set(title="Size of the marked regions", xlabel="% of the slide's tiles", ylabel="Slides")
    sizes.locator_params("y", integer=True)
    means = [np.mean([row["mean_percentile"] for row in rows if row["model"] == model]) for model in models]
    ranks.bar_label(ranks.barh(range(len(models)), means, 0.6), fmt="%.1f", padding=3)
    ranks.set_yticks(range(len(models)), [short(model) for model in models], parse_math=False)
    ranks.axvline(50, color="0.3", linestyle=":")
    ranks.set(
        title="Attention inside them", xlabel="Mean percentile; 50 is chance", xlim=(0, 108), ylim=(len(models), -1)
    )
    return figure
