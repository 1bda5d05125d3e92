"""Whether a model holds elsewhere: the site check, the held-out cohorts' scores, and the flow of patients."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.user_code import folder_safe
from wsi_pipeline.stages.evaluate.charts.forest import forest_chart
from wsi_pipeline.stages.evaluate.drawing import Chart, figure_of, new_axes, short
from wsi_pipeline.stages.evaluate.predictions import Predictions, Row
from wsi_pipeline.stages.evaluate.scores.intervals import interval_cells

LINE = 0.17  # The flow chart is laid out in inches. This is the height of a line of its text.
COLUMN = 2.5
CHARACTERS_IN_A_COLUMN = 32
ARROW = 0.35


def site_check_chart(task: Task, check: Mapping[str, Any]) -> Chart:
    """Draw the three findings of a `site_check`."""
    scoring = task.scoring
    labels = {
        "site_auc": "Naming the site (AUC)",
        "by_patient": f"Folds by patient ({scoring.headline_title})",
        "by_site": f"Folds by site ({scoring.headline_title})",
    }
    rows = [{"finding": name, "score": check[name], **interval_cells(check.get(f"{name}_ci95"))} for name in labels]
    title = f"Site check, over {check['sites']} sites"
    axis = "Score of a linear model (95% CI)"
    return forest_chart("site_check", title, axis, rows, list(labels.values()), "score", scoring.chance)


def calibration_charts(task: Task, cohorts: Mapping[str, Predictions]) -> list[Chart]:
    """Draw the calibration of each cohort, all of which have scored rows."""
    charts: list[Chart] = []
    for name, chart in task.presenting.calibration_charts(cohorts).items():
        chart.name = "calibration"
        charts.append(for_cohort(chart, name, charts))
    return charts


def for_cohort(chart: Chart, cohort: str, others: Sequence[Chart]) -> Chart:
    """Put a cohort's name in a chart's title, and in the name of its files, which none of the `others` may have."""
    chart.name = f"external_{chart.name}_{folder_safe(cohort)[:60]}"
    if any(other.name.casefold() == chart.name.casefold() for other in others):
        chart.name += f"_{len(others)}"
    axes = chart.axes[0]
    subject = re.split("[,;]", axes.get_title())[0]
    axes.set_title(f"{subject}: {short(cohort, 24)}", fontsize=11, parse_math=False)
    return chart


def flow_chart(task: Task, given: int, left_out: Mapping[str, int], cohorts: Mapping[str, Predictions]) -> Chart:
    """Draw how the slides that were `given` became cohorts.

    Args:
        left_out: The number of slides that are in no cohort, by the reason.
        cohorts: The development cohort, and then the held-out ones.
    """
    rows: list[Row] = [{"step": "given", "slides": given}]
    rows += [{"step": reason, "slides": count} for reason, count in left_out.items()]
    boxes: list[list[str]] = []
    everyone: list[Sample] = []
    for name, predictions in cohorts.items():
        samples = _distinct([sample for part in predictions.parts for sample in part.samples])
        scored = _distinct([part.samples[row] for part in predictions.parts for row in part.scored_rows])
        role = "held out" if boxes else "cross-validated"
        lines = [f"{short(name, 40)}, {role}", _size_text(samples, predictions.patients_known)]
        if len(scored) < len(samples):
            lines.append(f"scored: {_size_text(scored, predictions.patients_known)}")
        if scored:
            lines.append(task.presenting.describe_in_aggregate(scored, predictions.classes))
        boxes.append(_wrapped(lines, CHARACTERS_IN_A_COLUMN))
        rows += [{"step": name} | _size(samples), {"step": f"{name}, scored"} | _size(scored)]
        everyone += samples
    known = all(predictions.patients_known for predictions in cohorts.values())
    reasons = _wrapped([f"{count} {reason}" for reason, count in left_out.items()], 40)
    chart = _draw_flow(f"{given} slides given", reasons, _size_text(_distinct(everyone), known), boxes)
    chart.rows = rows
    return chart


def _draw_flow(given: str, reasons: list[str], included: str, boxes: Sequence[list[str]]) -> Chart:
    """The y axis runs downwards."""
    axes = new_axes("patient_flow", "Flow of patients", "", "")
    axes.set_axis_off()
    half_width = max(len(boxes), 3) * COLUMN / 2
    below_given = _box(axes, 0, 0.1, [given])
    top = below_given + ARROW
    if reasons:
        top = _box(axes, 0.5, below_given + LINE, reasons, align="left") + LINE
        middle = (below_given + top) / 2
        _arrow(axes, (0, middle), (0.42, middle))
    _arrow(axes, (0, below_given), (0, top))
    below_included = _box(axes, 0, top, [included])
    fork = below_included + ARROW / 2
    columns = [(place - (len(boxes) - 1) / 2) * COLUMN for place in range(len(boxes))]
    axes.plot([0, 0, columns[0], columns[-1]], [below_included, fork, fork, fork], color="0.3", linewidth=1)
    bottom = fork
    for x, lines in zip(columns, boxes, strict=True):
        _arrow(axes, (x, fork), (x, fork + ARROW))
        bottom = max(bottom, _box(axes, x, fork + ARROW, lines))
    axes.set(xlim=(-half_width, half_width), ylim=(bottom + 0.1, 0))
    chart = figure_of(axes)
    height = bottom + 0.5
    chart.set_layout_engine("none")
    chart.set_size_inches(2 * half_width, height)
    axes.set_position((0, 0, 1, (bottom + 0.1) / height))
    return chart


def _box(axes: Axes, x: float, top: float, lines: Sequence[str], align: str = "center") -> float:
    """Write lines in a frame, and return where it ends."""
    height = LINE * (len(lines) + 0.6)
    frame = {"boxstyle": "round,pad=0.5", "facecolor": "#f1f4f8", "edgecolor": "0.5"}
    text = "\n".join(lines)
    axes.text(x, top + height / 2, text, ha=align, va="center", size=9, linespacing=1.35, bbox=frame, parse_math=False)
    return top + height


def _arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float]) -> None:
    style = {"arrowstyle": "-|>", "color": "0.3", "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=style, zorder=1)


def _wrapped(lines: Sequence[str], width: int) -> list[str]:
    return [piece for line in lines for piece in textwrap.wrap(line, width)]


def _distinct(samples: Sequence[Sample]) -> list[Sample]:
    return list({sample.slides: sample for sample in samples}.values())


def _size(samples: Sequence[Sample]) -> Row:
    slides = {slide for sample in samples for slide in sample.slides}
    return {"slides": len(slides), "patients": len({sample.patient for sample in samples})}


def _size_text(samples: Sequence[Sample], patients_known: bool) -> str:
    return ("{patients} patients, {slides} slides" if patients_known else "{slides} slides").format(**_size(samples))
