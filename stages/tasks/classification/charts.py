"""A classifier's charts: ROC, precision and recall, the confusion matrix and calibration."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wsi_pipeline.stages.common.task.scoring import Scored, ScoringPart, score
from wsi_pipeline.stages.evaluate.drawing import Chart, figure_of, new_axes, short, with_legend
from wsi_pipeline.stages.evaluate.predictions import Predictions
from wsi_pipeline.stages.tasks.classification.calibration import Reliability
from wsi_pipeline.stages.tasks.classification.operating_point import FlagScorer, flagged_rows, positive_index
from wsi_pipeline.stages.tasks.classification.scoring import pooled_chances, ranked_classes

MOST_CLASSES = 10
DOT_NOTE = "; a dot marks the operating point"
FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)


class Curve(NamedTuple):
    """The folds and the classes that one ROC curve is the mean over."""

    folds: Sequence[Scored]
    classes: Sequence[int]


def class_charts(scoring: ScoringPart, predictions: Predictions) -> list[Chart]:
    """Draw the scored rows. With an operating point, every chart is of its class and shows its threshold."""
    classes = predictions.classes
    folds = predictions.scored(scoring)
    rows = Scored.pooled(folds)
    positive = positive_index(predictions.parts[0], classes)
    ranked = ranked_classes(len(classes), positive)[:MOST_CLASSES]
    roc = roc_chart({classes[index]: Curve(folds, [index]) for index in ranked})
    calibration = calibration_chart(scoring, predictions)
    if positive is None:
        return [
            roc,
            precision_recall_chart(rows, dict(enumerate(classes[:MOST_CLASSES]))),
            confusion_chart(rows.truth, np.asarray(rows.calls), classes, "Confusion matrix", "Predicted"),
            calibration,
        ]

    name = classes[positive]
    flagged = Scored.pooled(flagged_rows(predictions))
    at_point = score(FlagScorer(), flagged)
    precision_recall = precision_recall_chart(rows, {positive: name})
    specificity = at_point["specificity"]
    _mark_operating_point(roc, None if specificity is None else 1 - specificity, at_point["sensitivity"])
    _mark_operating_point(precision_recall, at_point["sensitivity"], at_point["ppv"])
    other = classes[1 - positive] if len(classes) == 2 else f"not {name}"
    confusion = confusion_chart(
        flagged.truth.astype(int), flagged.output.astype(int), [other, name], "At the operating point", "Flagged as"
    )
    return [roc, precision_recall, confusion, calibration]


def cohorts_roc(scoring: ScoringPart, cohorts: Mapping[str, Predictions]) -> Chart:
    """Draw a curve for each cohort, with a dot where the model's threshold put it."""
    first = next(iter(cohorts.values()))
    positive = positive_index(first.parts[0], first.classes)
    ranked = ranked_classes(len(first.classes), positive)
    chart = roc_chart({name: Curve(predictions.scored(scoring), ranked) for name, predictions in cohorts.items()})
    chart.name = "external_roc"
    of = short(first.classes[ranked[0]], 20) if len(ranked) == 1 else "the classes' mean"
    chart.axes[0].set_title(f"ROC of {of}, by cohort", fontsize=11, parse_math=False)
    for line, name in chart.series.items() if positive is not None else ():
        at_point = score(FlagScorer(), Scored.pooled(flagged_rows(cohorts[name])))
        if at_point["specificity"] is not None:
            _mark_operating_point(chart, 1 - at_point["specificity"], at_point["sensitivity"], line.get_color())
    return chart


def _mark_operating_point(chart: Chart, x: float | None, y: float | None, colour: Any = "k") -> None:
    if x is not None and y is not None:
        axes = chart.axes[0]
        axes.scatter([x], [y], 30, color=colour, edgecolors="k", zorder=3, clip_on=False)
        axes.set_xlabel(axes.get_xlabel().removesuffix(DOT_NOTE) + DOT_NOTE, fontsize=9)


def _flagged_counts(positive: np.ndarray, output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the false and the true positives as a threshold falls, from above every output to below each in turn."""
    step = np.unique(-output, return_inverse=True)[1] + 1
    return np.bincount(step, ~positive).cumsum(), np.bincount(step, positive).cumsum()


def mean_roc(folds: Sequence[Scored], classes: Sequence[int]) -> tuple[np.ndarray, np.ndarray] | None:
    """Average each class's curve against the rest over folds, as the reported AUC does. None if none is defined."""
    curves = []
    for fold in folds:
        for index in classes:
            positive = fold.truth == index
            if positive.any() and not positive.all():
                false, true = _flagged_counts(positive, fold.output[:, index])
                curves.append(np.interp(FALSE_POSITIVE_RATES, false / false[-1], true / true[-1]))
    if not curves:
        return None
    return np.r_[0, FALSE_POSITIVE_RATES], np.r_[0, np.mean(curves, axis=0)]


def roc_chart(curves: Mapping[str, Curve]) -> Chart:
    axes = new_axes("roc", "ROC, mean over folds", "False positive rate", "True positive rate", diagonal=True)
    lines = {}
    for name, curve in curves.items():
        if points := mean_roc(curve.folds, curve.classes):
            lines[name] = axes.plot(*points)[0]
    return with_legend(axes, lines, "lower right")


def precision_recall_chart(rows: Scored, names: Mapping[int, str]) -> Chart:
    """Draw a curve for each class that `names` has, by its index."""
    axes = new_axes("precision_recall", "Precision and recall, folds pooled", "Recall", "Precision")
    lines = {}
    for index, name in names.items():
        if (rows.truth == index).any():
            false, true = _flagged_counts(rows.truth == index, rows.output[:, index])
            precision = true[1:] / (true + false)[1:]
            lines[name] = axes.step(true / true[-1], np.r_[precision[0], precision], where="pre")[0]
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return with_legend(axes, lines, "lower left")


def confusion_chart(truth: np.ndarray, calls: np.ndarray, classes: Sequence[str], title: str, x_label: str) -> Chart:
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (truth, calls), 1)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    axes = new_axes("confusion", title, x_label, "True")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    names = [short(name, 14) for name in classes]
    axes.set_xticks(range(len(names)), names, parse_math=False, rotation=45 if len(names) > 3 else 0)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    rows = []
    for (row, column), count in np.ndenumerate(counts):
        rows.append({"true": classes[row], "predicted": classes[column], "count": int(count)})
        if len(names) <= MOST_CLASSES:
            colour = "w" if shares[row, column] > 0.6 else "k"
            axes.text(column, row, str(count), ha="center", va="center", color=colour)
    figure_of(axes).rows = rows
    return figure_of(axes)


def calibration_chart(scoring: ScoringPart, predictions: Predictions) -> Chart:
    """Draw how often the raw and the calibrated probabilities came true: of the flagged class, or else the top one."""
    rows = Scored.pooled(predictions.scored(scoring))
    versions = {"raw": rows.output, "calibrated": pooled_chances(predictions)}
    positive = positive_index(predictions.parts[0], predictions.classes)
    of = "the top class" if positive is None else short(predictions.classes[positive], 20)
    title = "Calibration; a dot's area is its count"
    axes = new_axes("calibration", title, f"Probability of {of}", "Share that came true", diagonal=True)
    lines = {}
    for name, probabilities in versions.items():
        stated, observed, counts = Reliability.of(probabilities, rows.truth, positive)
        lines[name] = axes.plot(stated, observed)[0]
        axes.scatter(stated, observed, 8 + 150 * counts / counts.sum(), color=lines[name].get_color(), clip_on=False)
    return with_legend(axes, lines, "upper left")
