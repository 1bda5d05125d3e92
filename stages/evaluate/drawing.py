"""What all charts share. Users' words reach matplotlib as plain text, never as its maths markup."""

import io
import warnings

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = matplotlib.colormaps["tab20"](np.r_[0:20:2, 1:20:2])


def picture(figure: Figure, format: str = "png", dpi: int = 130) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # A glyph that the font lacks is no fault.
        figure.savefig(buffer, format=format, dpi=dpi)
    return buffer.getvalue()


def new_axes(title: str, x: str, y: str, diagonal: bool = False) -> Axes:
    axes = Figure(figsize=(4.6, 3.8), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.set_title(title, fontsize=11)
    axes.set_prop_cycle(color=COLOURS)
    axes.spines[["top", "right"]].set_visible(False)
    if diagonal:
        axes.plot([0, 1], [0, 1], color="0.7", linestyle=":")
    return axes


def with_legend(axes: Axes, lines: dict, corner: str) -> Figure:
    if lines:
        legend = axes.legend(lines.values(), ["line"] * len(lines), loc=corner, fontsize=8, frameon=False)  # type: ignore[call-overload]
        for text, name in zip(legend.get_texts(), lines, strict=True):
            text.set(text=short(name), parse_math=False)
    return figure_of(axes)


def figure_of(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


def short(name: str, most: int = 36) -> str:
    return name if len(name) <= most else name[: most - 1] + "…"
