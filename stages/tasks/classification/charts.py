"""ROC, precision and recall, the confusion matrix and calibration."""

from collections.abc import Sequence

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_curve, roc_curve

from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.drawing import Chart, figure_of, new_axes, short, with_legend
from wsi_pipeline.stages.tasks.classification.calibration import reliability

MOST_CLASSES = 10
FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)


def class_charts(
    folds: Sequence[Scored], calls: np.ndarray, calibrated: np.ndarray, classes: Sequence[str]
) -> list[Chart]:
    truth, output = np.concatenate([fold.truth for fold in folds]), np.concatenate([fold.output for fold in folds])
    shown = list(enumerate(classes))[len(classes) == 2 : MOST_CLASSES]
    return [
        roc_chart({name: (folds, [index]) for index, name in shown}),
        precision_recall_chart(truth, output, classes),
        confusion_chart(truth, calls, classes),
        calibration_chart(truth, {"raw": output, "calibrated": calibrated}),
    ]


def mean_roc(folds: Sequence[Scored], classes: Sequence[int]) -> tuple[np.ndarray, np.ndarray] | None:
    """Average each class's curve against the rest over folds, as the reported AUC does. None if none is defined."""
    curves = [
        np.interp(FALSE_POSITIVE_RATES, *roc_curve(positive, fold.output[:, index])[:2])
        for fold in folds
        for index in classes
        if (positive := fold.truth == index).any() and not positive.all()
    ]
    return (np.r_[0, FALSE_POSITIVE_RATES], np.r_[0, np.mean(curves, axis=0)]) if curves else None


def roc_chart(curves: dict[str, tuple[Sequence[Scored], Sequence[int]]]) -> Chart:
    """Draw each named curve: the mean over some folds and some classes."""
    axes = new_axes("roc", "ROC, mean over folds", "False positive rate", "True positive rate", diagonal=True)
    drawn = {name: curve for name, (folds, classes) in curves.items() if (curve := mean_roc(folds, classes))}
    return with_legend(axes, {name: axes.plot(*curve)[0] for name, curve in drawn.items()}, "lower right")


def precision_recall_chart(truth: np.ndarray, probabilities: np.ndarray, classes: Sequence[str]) -> Chart:
    axes, lines = new_axes("precision_recall", "Precision and recall, folds pooled", "Recall", "Precision"), {}
    for index, name in enumerate(classes[:MOST_CLASSES]):
        if (truth == index).any():
            precision, recall, _ = precision_recall_curve(truth == index, probabilities[:, index])
            precision[-1] = precision[-2]  # The library ends on a precision of 1 that no threshold has.
            lines[name] = axes.step(recall[::-1], precision[::-1], where="pre")[0]
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return with_legend(axes, lines, "lower left")


def confusion_chart(truth: np.ndarray, calls: np.ndarray, classes: Sequence[str]) -> Chart:
    counts = confusion_matrix(truth, calls, labels=np.arange(len(classes)))
    axes, shares = (
        new_axes("confusion", "Confusion matrix", "Predicted", "True"),
        counts / counts.sum(1, keepdims=True).clip(min=1),
    )
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    names = [short(name, 14) for name in classes]
    axes.set_xticks(range(len(names)), names, parse_math=False, rotation=45 * (len(names) > 3))
    axes.set_yticks(range(len(names)), names, parse_math=False)
    for (row, column), count in np.ndenumerate(counts) if len(names) <= MOST_CLASSES else ():
        axes.text(column, row, str(count), ha="center", va="center", color="w" if shares[row, column] > 0.6 else "k")
    figure_of(axes).rows = [
        {"true": classes[i], "predicted": classes[j], "count": int(n)} for (i, j), n in np.ndenumerate(counts)
    ]
    return figure_of(axes)


def calibration_chart(truth: np.ndarray, versions: dict[str, np.ndarray]) -> Chart:
    axes, lines = (
        new_axes(
            "calibration",
            "Calibration; a dot's area is its count",
            "Probability of the top class",
            "Share correct",
            True,
        ),
        {},
    )
    for name, probabilities in versions.items():
        confidence, accuracy, counts = reliability(probabilities, truth)
        lines[name] = axes.plot(confidence, accuracy)[0]
        axes.scatter(
            confidence, accuracy, 8 + 150 * counts / counts.sum(), color=lines[name].get_color(), clip_on=False
        )
    return with_legend(axes, lines, "upper left")
