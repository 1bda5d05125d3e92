"""What all charts share. Users' words reach matplotlib as plain text, never as its maths markup."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = matplotlib.colormaps["tab20"](np.r_[0:20:2, 1:20:2])
PANELS_IN_A_ROW = 3


class Chart(Figure):
    """A figure with the name of its files. `rows` are its numbers, where they are not just its named lines."""

    name: str
    series: dict[Any, str]
    rows: list[dict[str, Any]] | None = None

    def numbers(self) -> list[dict[str, Any]]:
        """Return the rows of the table that goes with the chart."""
        if self.rows is not None:
            return self.rows
        rows = []
        for line in self.axes[0].get_lines():
            if line in self.series:
                for x, y in np.asarray(line.get_xydata()).tolist():
                    rows.append({"series": self.series[line], "x": x, "y": y if np.isfinite(y) else None})
        return rows


def picture(figure: Figure, format: str = "png", dpi: int = 130) -> bytes:
    """Return a figure's file. An SVG keeps its words as text, and has no date or random id, so it never changes."""
    buffer = io.BytesIO()
    options: dict[str, Any] = {"metadata": {"Date": None, "Creator": None}}
    if format == "png":
        options = {"pil_kwargs": {"compress_level": 1}}  # Higher levels take several times as long for little gain.
    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),  # A glyph that the font lacks is no fault.
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "wsi-pipeline"}),
    ):
        if format == "png" and (layout := figure.get_layout_engine()):
            # Left to savefig, the layout would cost a second drawing of every picture in the figure.
            layout.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(buffer, format=format, dpi=dpi, **options)
    return buffer.getvalue()


def new_axes(name: str, title: str, x: str, y: str, diagonal: bool = False) -> Axes:
    """Start a chart whose files are called `name`, with the axis labels `x` and `y`."""
    (axes,) = new_panels(name, [title], x, y, diagonal)
    return axes


def new_panels(name: str, titles: Sequence[str], x: str, y: str, diagonal: bool = False) -> list[Axes]:
    """Start a chart like that of `new_axes`, with a panel for each title."""
    columns = min(len(titles), PANELS_IN_A_ROW)
    rows = math.ceil(len(titles) / columns)
    chart = Chart(figsize=(4.6 * columns, 3.8 * rows), layout="constrained")
    chart.name = name
    chart.series = {}
    return [
        _styled(chart.add_subplot(rows, columns, place), title, x, y, diagonal) for place, title in enumerate(titles, 1)
    ]


def _styled(axes: Axes, title: str, x: str, y: str, diagonal: bool) -> Axes:
    axes.set(xlabel=x, ylabel=y)
    axes.xaxis.label.set_parse_math(False)
    axes.yaxis.label.set_parse_math(False)
    axes.set_title(title, fontsize=11, parse_math=False)
    axes.set_prop_cycle(color=COLOURS)
    axes.spines[["top", "right"]].set_visible(False)
    if diagonal:
        axes.plot([0, 1], [0, 1], color="0.7", linestyle=":")
    return axes


def with_legend(axes: Axes, lines: dict, corner: str) -> Chart:
    """Finish a chart, naming its `lines`."""
    figure_of(axes).series = {line: name for name, line in lines.items()}
    if lines:
        # Names are set afterwards, since a legend drops one that begins with an underscore.
        legend = axes.legend(lines.values(), ["line"] * len(lines), loc=corner, fontsize=8, frameon=False)  # type: ignore[call-overload]
        for text, name in zip(legend.get_texts(), lines, strict=True):
            text.set(text=short(name), parse_math=False)
    return figure_of(axes)


def figure_of(axes: Axes) -> Chart:
    assert isinstance(axes.figure, Chart)
    return axes.figure


def short(name: str, most: int = 36) -> str:
    """Cut a name to `most` characters."""
    return name if len(name) <= most else name[: most - 1] + "…"
