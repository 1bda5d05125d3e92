"""Kaplan–Meier curves of the risk groups over their numbers at risk, and the calibration of predicted survival."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.stats import CensoredData, ecdf

from wsi_pipeline.stages.common.task.scoring import Scored, ScoringPart
from wsi_pipeline.stages.evaluate.drawing import Chart, figure_of, new_axes, new_panels, short, with_legend
from wsi_pipeline.stages.evaluate.predictions import Predictions, Row
from wsi_pipeline.stages.tasks.survival.risks import (
    by_patient,
    curve_times,
    events_of,
    high_risk,
    log_rank,
    risk_models,
    survival_curves,
)

MOST_CALIBRATION_GROUPS = 4
PATIENTS_IN_A_GROUP = 20


def kaplan_meier_chart(scoring: ScoringPart, name: str, panels: Mapping[str, Predictions]) -> Chart:
    """Draw the patients at high risk and the others, in a panel for each title."""
    rows: list[Row] = []
    all_axes = new_panels(name, [short(title, 14) for title in panels], "Time", "No event")
    for axes, (title, predictions) in zip(all_axes, panels.items(), strict=True):
        risks = _risk_groups(scoring, predictions)
        drawn = _draw_groups(axes, risks.truth, events_of(risks), risks.output, predictions.inflation)
        rows += [{"cohort": title} | row for row in drawn] if len(panels) > 1 else drawn
    chart = figure_of(all_axes[0])
    chart.rows = rows
    return chart


def calibration_charts(scoring: ScoringPart, cohorts: Mapping[str, Predictions]) -> dict[str, Chart]:
    """Draw each cohort at the model's horizons or, if it has none, a quarter of the way along its curves."""
    parts = [part for predictions in cohorts.values() for part in predictions.parts]
    end = curve_times([model for part in parts for model in risk_models(part.confidence)])[-1]
    horizons = parts[0].extras.get("horizons") or [float(f"{end / 4:.2g}")]
    return {name: _calibration_chart(scoring, predictions, horizons) for name, predictions in cohorts.items()}


def _calibration_chart(scoring: ScoringPart, predictions: Predictions, horizons: list[float]) -> Chart:
    """Patients are grouped by their predicted chance. A group that was not followed up to the horizon has no dot."""
    axes = new_axes(
        "calibration", "Calibration", "Predicted chance of no event", "Kaplan–Meier estimate", diagonal=True
    )
    lines = {}
    for horizon in horizons:
        patients = _chances(scoring, predictions, horizon)
        groups = int(np.clip(len(patients.truth) // PATIENTS_IN_A_GROUP, 1, MOST_CALIBRATION_GROUPS))
        stated = []
        observed = []
        for rows in np.array_split(np.argsort(patients.output, kind="stable"), groups):
            group = patients.take(rows)
            estimate = float(_survival(group.truth, events_of(group)).evaluate(horizon))
            if group.truth.max() >= horizon or not estimate:
                stated.append(group.output.mean())
                observed.append(estimate)
        (lines[f"by time {horizon:g}"],) = axes.plot(stated, observed, marker="o", clip_on=False)
    return with_legend(axes, lines, "upper left")


def _chances(scoring: ScoringPart, predictions: Predictions, horizon: float) -> Scored:
    """Return each patient with their predicted chance of no event by the horizon."""
    folds = [
        by_patient(replace(fold, output=survival_curves(part, [horizon])[part.scored_rows, 0]))
        for part, fold in zip(predictions.scored_parts, predictions.scored(scoring), strict=True)
    ]
    return Scored.pooled(folds).one_row_a_patient()


def _risk_groups(scoring: ScoringPart, predictions: Predictions) -> Scored:
    """Return each patient with whether their risk is high."""
    folds = []
    for part, fold in zip(predictions.scored_parts, predictions.scored(scoring), strict=True):
        patients = by_patient(fold)
        folds.append(replace(patients, output=high_risk(part, patients.output)))
    # Where test sets overlap, a patient is counted once: a test on repeated patients would flatter.
    return Scored.pooled(folds).one_row_a_patient()


def _survival(times: np.ndarray, events: np.ndarray) -> Any:
    return ecdf(CensoredData.right_censored(times, ~events)).sf


def _draw_groups(axes: Axes, times: np.ndarray, events: np.ndarray, high: np.ndarray, inflation: float) -> list[Row]:
    """Draw one panel, and return its numbers. `inflation` corrects the log-rank test for cross-validation."""
    p = log_rank(times, events, high, inflation)
    test = "corrected log-rank" if inflation > 1 else "log-rank"
    result = "undefined" if p is None else f"= {p:.2g}"
    axes.set_title(f"{axes.get_title()}, {test} p {result}", fontsize=11, parse_math=False)
    ticks = [tick for tick in MaxNLocator(6).tick_values(0, times.max() or 1) if 0 <= tick <= times.max()]
    lines = {}
    rows = []

    def below(text: str, x: float, line: int, **style: Any) -> None:
        axes.annotate(
            text, (x, 0), (0, -40 - 11 * line), ("data", "axes fraction"), "offset points", fontsize=8, **style
        )

    below("Number at risk", 0, 0)
    for number, (name, group) in enumerate((("low", ~high), ("high", high)), 1):
        if group.any():
            curve = _survival(times[group], events[group])
            (line,) = axes.step(np.r_[0, curve.quantiles], np.r_[1, curve.probabilities], where="post")
            censored = times[group & ~events]
            axes.plot(censored, curve.evaluate(censored), "|", color=line.get_color())
            lines[f"{name} risk, n = {group.sum()}, {events[group].sum()} events"] = line
            for tick in ticks:
                below(str((times[group] >= tick).sum()), tick, number, ha="center", color=line.get_color())
            for time in np.unique(np.r_[ticks, curve.quantiles]).tolist():
                at_risk = int((times[group] >= time).sum())
                survival = float(curve.evaluate(time))
                rows.append({"group": name, "time": time, "survival": survival, "at_risk": at_risk, "log_rank_p": p})
    axes.set(ylim=(-0.02, 1.02), xticks=ticks)
    with_legend(axes, lines, "best")
    return rows
