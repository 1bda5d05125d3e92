"""Bags as points in a plane, coloured by outcome and by site. Sites that lie apart are a batch effect."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.cohort.tcga import site_of
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.user_code import folder_safe
from wsi_pipeline.stages.evaluate.drawing import Chart, figure_of, new_axes, short, with_legend

MOST_COLOURS = 10
GREY = "0.8"
DOTS: dict[str, Any] = {"s": 14, "linewidths": 0}


def cohort_maps(vectors: np.ndarray, samples: Sequence[Sample], task: Task | None) -> list[Chart]:
    """Draw the first two principal components, once for each thing that is known of the bags.

    Args:
        vectors: A mean feature or an embedding for each bag.
        samples: The bags, in the same order.
        task: Names the outcome, if there is one.
    """
    return coloured_maps(vectors, _colourings(samples, task), named={})


def coloured_maps(
    vectors: np.ndarray, colourings: Mapping[str, Sequence[Any]], named: Mapping[int, str]
) -> list[Chart]:
    """Draw the first two principal components once for each colouring, or once without colours.

    Args:
        vectors: One for each bag.
        colourings: Each bag's value, by column.
        named: The names to write beside some of the bags, by row.
    """
    if min(vectors.shape) < 2 or not np.ptp(vectors, axis=0).any():
        return []
    points, shares = _first_components(vectors)
    labels = [f"Component {number}, {share:.0%} of the variance" for number, share in enumerate(shares, 1)]
    colourings = colourings or {"": [None] * len(vectors)}
    charts = [_map(points, labels, name, values) for name, values in colourings.items()]
    for chart in charts:
        _name_points(chart.axes[0], points, named)
    return charts


def _name_points(axes: Axes, points: np.ndarray, named: Mapping[int, str]) -> None:
    """Each name lies on the side of its point that has more room."""
    for row, name in named.items():
        x, y = points[row]
        is_left = x < np.mean(axes.get_xlim())
        axes.scatter(x, y, s=60, facecolors="none", edgecolors="black", linewidths=0.8)
        place: dict[str, Any] = {"xytext": (6 if is_left else -6, 3), "ha": "left" if is_left else "right"}
        axes.annotate(short(name, 24), (x, y), textcoords="offset points", fontsize=7, parse_math=False, **place)


def _first_components(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first two principal components of each vector, and their shares of the variance."""
    centred = vectors - vectors.mean(0, dtype=np.float64)
    _, singular, directions = np.linalg.svd(centred, full_matrices=False)
    # A direction's sign is arbitrary. Its largest loading is made positive, so that all machines draw one map.
    plane = np.array([row * np.sign(row[np.abs(row).argmax()]) for row in directions[:2]])
    return centred @ plane.T, singular[:2] ** 2 / (singular**2).sum()


def _colourings(samples: Sequence[Sample], task: Task | None) -> dict[str, list[Any]]:
    """Return each bag's outcome and site, by column, without the columns that are empty."""
    truths = [task.presenting.truth_columns(sample) if task else {} for sample in samples]
    columns = {name: [truth[name] for truth in truths] for name in truths[0]}
    columns["site"] = list(map(site_of, samples))
    return {name: values for name, values in columns.items() if any(value is not None for value in values)}


def _map(points: np.ndarray, labels: Sequence[str], name: str, values: Sequence[Any]) -> Chart:
    file_name = f"map_{folder_safe(name)}" if name else "map"
    title = f"Bags by {name}" if name else "Bags"
    axes = new_axes(file_name, title, x=labels[0], y=labels[1])
    axes.set(xticks=[], yticks=[])
    if any(isinstance(value, float) for value in values):
        _shade(axes, points, np.array(values, float))
    else:
        _colour_groups(axes, points, values)
    chart = figure_of(axes)
    chart.rows = [
        {"x": x, "y": y, name or "value": value} for (x, y), value in zip(points.tolist(), values, strict=True)
    ]
    return chart


def _shade(axes: Axes, points: np.ndarray, numbers: np.ndarray) -> None:
    x, y = points.T
    unknown = np.isnan(numbers)
    axes.scatter(x[unknown], y[unknown], color=GREY, **DOTS)
    figure_of(axes).colorbar(axes.scatter(x, y, c=numbers, **DOTS))


def _colour_groups(axes: Axes, points: np.ndarray, values: Sequence[Any]) -> None:
    """Give the commonest values a colour each, and the rest grey."""
    x, y = points.T
    counts = Counter(value for value in values if value is not None)
    groups = sorted(value for value, _ in counts.most_common(MOST_COLOURS))
    if not groups:
        axes.scatter(x, y, **DOTS)
        return
    marks = {}
    for group in groups:
        members = [value == group for value in values]
        marks[str(group)] = axes.scatter(x[members], y[members], zorder=2, **DOTS)
    others = [value not in groups for value in values]
    if any(others):
        marks["other or unknown"] = axes.scatter(x[others], y[others], color=GREY, **DOTS)
    with_legend(axes, marks, "upper left")
    legend = axes.get_legend()
    assert legend
    legend.set_bbox_to_anchor((1, 1))
