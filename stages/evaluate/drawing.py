"""What all charts share. Users' words reach matplotlib as plain text, never as its maths markup."""

import io
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = matplotlib.colormaps["tab20"](np.r_[0:20:2, 1:20:2])


class Chart(Figure):
    """A figure with the name of its files. `rows` are its numbers, where they are not just its named lines."""

    name: str
    series: dict[Any, str]
    rows: list[dict[str, Any]] | None = None

    def numbers(self) -> list[dict[str, Any]]:
        if self.rows is not None:
            return self.rows
        lines = [line for line in self.axes[0].get_lines() if line in self.series]
        points = ((self.series[line], x, y) for line in lines for x, y in np.asarray(line.get_xydata()).tolist())
        return [{"series": name, "x": x, "y": y if np.isfinite(y) else None} for name, x, y in points]


def picture(figure: Figure, format: str = "png", dpi: int = 130) -> bytes:
    """An SVG keeps its words as text, and has no date or random id, so that it is the same each time."""
    buffer, metadata = io.BytesIO(), {"metadata": {"Date": None, "Creator": None}} if format == "svg" else {}
    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),  # A glyph that the font lacks is no fault.
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "wsi-pipeline"}),
    ):
        figure.savefig(buffer, format=format, dpi=dpi, **metadata)  # type: ignore[arg-type]
    return buffer.getvalue()


def new_axes(name: str, title: str, x: str, y: str, diagonal: bool = False) -> Axes:
    chart = Chart(figsize=(4.6, 3.8), layout="constrained")
    chart.name, chart.series, axes = name, {}, chart.subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.set_title(title, fontsize=11)
    axes.set_prop_cycle(color=COLOURS)
    axes.spines[["top", "right"]].set_visible(False)
    if diagonal:
        axes.plot([0, 1], [0, 1], color="0.7", linestyle=":")
    return axes


def with_legend(axes: Axes, lines: dict, corner: str) -> Chart:
    figure_of(axes).series = {line: name for name, line in lines.items()}
    if lines:
        legend = axes.legend(lines.values(), ["line"] * len(lines), loc=corner, fontsize=8, frameon=False)  # type: ignore[call-overload]
        for text, name in zip(legend.get_texts(), lines, strict=True):
            text.set(text=short(name), parse_math=False)
    return figure_of(axes)


def figure_of(axes: Axes) -> Chart:
    assert isinstance(axes.figure, Chart)
    return axes.figure


def short(name: str, most: int = 36) -> str:
    return name if len(name) <= most else name[: most - 1] + "…"
