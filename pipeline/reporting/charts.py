"""The charts of a report. Users' words reach matplotlib as plain text, never as its maths markup."""

import io
import warnings
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wsi_pipeline.files import Record
from wsi_pipeline.stages.aggregate.metrics import Scored
from wsi_pipeline.stages.explain.calibration import reliability
from wsi_pipeline.stages.explain.curves import mean_roc, precision_recall
from wsi_pipeline.stages.explain.survival import kaplan_meier, log_rank

MOST_CLASSES = 10
COLOURS = matplotlib.colormaps["tab20"](np.r_[0:20:2, 1:20:2])


def picture(figure: Figure, format: str = "png", dpi: int = 130) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # A glyph that the font lacks is no fault.
        figure.savefig(buffer, format=format, dpi=dpi)
    return buffer.getvalue()


def roc_chart(curves: dict[str, tuple[Sequence[Scored], Sequence[int]]]) -> Figure:
    """Draw each named curve: the mean over some folds and some classes."""
    axes = _axes("ROC, mean over folds", "False positive rate", "True positive rate", diagonal=True)
    drawn = {name: curve for name, (folds, classes) in curves.items() if (curve := mean_roc(folds, classes))}
    return _with_legend(axes, {name: axes.plot(*curve)[0] for name, curve in drawn.items()}, "lower right")


def precision_recall_chart(truth: np.ndarray, probabilities: np.ndarray, classes: Sequence[str]) -> Figure:
    axes, lines = _axes("Precision and recall, folds pooled", "Recall", "Precision"), {}
    for index, name in enumerate(classes[:MOST_CLASSES]):
        if (truth == index).any():
            lines[name] = axes.step(*precision_recall(truth == index, probabilities[:, index]), where="pre")[0]
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return _with_legend(axes, lines, "lower left")


def confusion_chart(truth: np.ndarray, probabilities: np.ndarray, classes: Sequence[str]) -> Figure:
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (truth, probabilities.argmax(1)), 1)
    axes, shares = _axes("Confusion matrix", "Predicted", "True"), counts / counts.sum(1, keepdims=True).clip(min=1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    names = [_short(name, 14) for name in classes]
    axes.set_xticks(range(len(names)), names, parse_math=False, rotation=45 * (len(names) > 3))
    axes.set_yticks(range(len(names)), names, parse_math=False)
    for (row, column), count in np.ndenumerate(counts) if len(names) <= MOST_CLASSES else ():
        axes.text(column, row, str(count), ha="center", va="center", color="w" if shares[row, column] > 0.6 else "k")
    return _figure(axes)


def calibration_chart(truth: np.ndarray, versions: dict[str, np.ndarray]) -> Figure:
    axes, lines = (
        _axes("Calibration; a dot's area is its count", "Probability of the top class", "Share correct", True),
        {},
    )
    for name, probabilities in versions.items():
        confidence, accuracy, counts = reliability(probabilities, truth)
        lines[name] = axes.plot(confidence, accuracy)[0]
        axes.scatter(
            confidence, accuracy, 8 + 150 * counts / counts.sum(), color=lines[name].get_color(), clip_on=False
        )
    return _with_legend(axes, lines, "upper left")


def kaplan_meier_chart(times: np.ndarray, events: np.ndarray, high: np.ndarray) -> Figure:
    p = log_rank(times, events, high)
    axes, lines = (
        _axes(f"Kaplan–Meier, log-rank p {'undefined' if p is None else f'= {p:.2g}'}", "Time", "No event"),
        {},
    )
    for name, group in (("low", ~high), ("high", high)):
        if group.any():
            steps, shares = kaplan_meier(times[group], events[group])
            shares = np.r_[1, shares]
            (line,) = axes.step(np.r_[0, steps, times[group].max()], np.r_[shares, shares[-1]], where="post")
            censored = times[group & ~events]
            axes.plot(censored, shares[np.searchsorted(steps, censored, "right")], "|", color=line.get_color())
            lines[f"{name} risk, n = {group.sum()}, {events[group].sum()} events"] = line
    axes.set(ylim=(-0.02, 1.02))
    return _with_legend(axes, lines, "best")


def regression_chart(truth: np.ndarray, predicted: np.ndarray) -> Figure:
    axes = _axes("Predicted against true", "True", "Predicted")
    axes.axline((float(truth.mean()),) * 2, slope=1, color="0.7", linestyle=":")
    axes.scatter(truth, predicted, 12, alpha=0.6)
    return _figure(axes)


def histogram_chart(values: np.ndarray, title: str, label: str, limit: float | None = None) -> Figure:
    axes = _axes(title, label, "Bags")
    axes.hist(values, 20, range=(min(0, values.min()), max(values.max(), limit or 0)) if limit else None)
    axes.locator_params("y", integer=True)
    if limit:
        axes.axvline(limit, color="tab:red", linestyle="--")
    return _figure(axes)


def learning_chart(parts: Sequence[Record], field: str, title: str) -> Figure:
    axes = _axes(title, "Epoch; a dot marks the one kept", "")
    for part in parts:
        values = [np.nan if epoch[field] is None else epoch[field] for epoch in part["history"]]
        axes.plot(range(1, len(values) + 1), values, marker="o", markevery=[part["best_epoch"] - 1])
    axes.locator_params("x", integer=True)
    return _figure(axes)


def retention_chart(rows: Sequence[Record], metric: str) -> Figure:
    """Draw score against the share of tiles kept: a line a strategy, or with several models a panel a strategy."""
    several = len({row["model"] for row in rows}) > 1
    figure = Figure(figsize=(12.6 if several else 4.6, 3.8), layout="constrained")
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
        _with_legend(axes, lines, "best")
    return figure


def annotation_chart(rows: Sequence[Record]) -> Figure:
    figure, models = Figure(figsize=(9.2, 3.8), layout="constrained"), list(dict.fromkeys(row["model"] for row in rows))
    sizes, ranks = figure.subplots(1, 2)
    sizes.hist([100 * row["share_of_tiles"] for row in rows if row["model"] == models[0]], 20)
    sizes.set(title="Size of the marked regions", xlabel="% of the slide's tiles", ylabel="Slides")
    sizes.locator_params("y", integer=True)
    means = [np.mean([row["mean_percentile"] for row in rows if row["model"] == model]) for model in models]
    ranks.bar_label(ranks.barh(range(len(models)), means, 0.6), fmt="%.1f", padding=3)
    ranks.set_yticks(range(len(models)), [_short(model) for model in models], parse_math=False)
    ranks.axvline(50, color="0.3", linestyle=":")
    ranks.set(
        title="Attention inside them", xlabel="Mean percentile; 50 is chance", xlim=(0, 108), ylim=(len(models), -1)
    )
    return figure


def _axes(title: str, x: str, y: str, diagonal: bool = False) -> Axes:
    axes = Figure(figsize=(4.6, 3.8), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.set_title(title, fontsize=11)
    axes.set_prop_cycle(color=COLOURS)
    axes.spines[["top", "right"]].set_visible(False)
    if diagonal:
        axes.plot([0, 1], [0, 1], color="0.7", linestyle=":")
    return axes


def _with_legend(axes: Axes, lines: dict, corner: str) -> Figure:
    if lines:
        legend = axes.legend(lines.values(), ["line"] * len(lines), loc=corner, fontsize=8, frameon=False)  # type: ignore[call-overload]
        for text, name in zip(legend.get_texts(), lines, strict=True):
            text.set(text=_short(name), parse_math=False)
    return _figure(axes)


def _figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


def _short(name: str, most: int = 36) -> str:
    return name if len(name) <= most else name[: most - 1] + "…"
