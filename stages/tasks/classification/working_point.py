"""A threshold on one class's probability, for a stated sensitivity or specificity."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wsi_pipeline.stages.cohort.identifiers import folded
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.task.scoring import Scored, Scorer, score
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions
from wsi_pipeline.stages.evaluate.scores.intervals import summarise
from wsi_pipeline.stages.evaluate.scores.metrics import ratio
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings

# For each metric: the column that says whom it is about (0 truth, 1 flag), and that column's value.
AMONG = {"sensitivity": (0, 1), "specificity": (0, 0), "ppv": (1, 1), "npv": (1, 0)}


def positive_class(evidence: EvidenceSettings, classes: Sequence[str]) -> str | None:
    if not (evidence.positive or evidence.sensitivity or evidence.specificity):
        return None
    if not evidence.positive or bool(evidence.sensitivity) == bool(evidence.specificity):
        raise UsageError("A working point takes --positive CLASS, with one of --sensitivity and --specificity.")
    if not (named := [name for name in classes if folded(name) == folded(evidence.positive)]):
        raise UsageError(f"--positive {evidence.positive}: choose one of the classes {listing(list(classes))}.")
    return named[0]


def fit_threshold(rows: Scored, positive: int, evidence: EvidenceSettings) -> float:
    """Take the order statistic at which one more patient has the wanted chance of falling on the right side."""
    wanted = (rows.truth == positive) == bool(evidence.sensitivity)
    if not len(scores := np.sort(rows.output[wanted, positive])):
        raise UsageError("No patient is left to choose the threshold on. Use several folds, or a validation part.")
    rank = min(math.ceil((len(scores) + 1) * (evidence.sensitivity or evidence.specificity or 0) - 1e-9), len(scores))
    return float(scores[-rank] if evidence.sensitivity else np.nextafter(scores[rank - 1], 2))


def flags(part: Part, classes: Sequence[str]) -> np.ndarray:
    return part.output[:, classes.index(part.extras["positive"])] >= part.extras["threshold"]


class Flagging(Scorer):
    shares = frozenset(AMONG)

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        among = {name: (fold.truth, fold.output)[column] == value for name, (column, value) in AMONG.items()}
        return {
            name: ratio(weights @ (rows & (fold.truth == fold.output)), weights @ rows) for name, rows in among.items()
        }

    def fewest(self, folds: Sequence[Scored], metric: str) -> int:
        column, value = AMONG[metric]
        return len({name for fold in folds for name in fold.patients[(fold.truth, fold.output)[column] == value]})


def flag_scores(predictions: Predictions, folds: Sequence[Scored]) -> dict[str, Any]:
    """Flags mean the same in every fold, so the folds are pooled."""
    classes, parts = predictions.classes, predictions.scored_parts
    positive = classes.index(parts[0].extras["positive"])
    columns = [
        (f.patients, f.truth == positive, flags(p, classes)[p.scored_rows]) for f, p in zip(folds, parts, strict=True)
    ]
    pooled = summarise(
        Flagging(), [Scored(*map(np.concatenate, zip(*columns, strict=True)))], inflation=predictions.inflation
    )
    by_fold = [score(Flagging(), Scored(*fold)) for fold in columns]
    return {name: metric | {"folds": [fold[name] for fold in by_fold]} for name, metric in pooled.items()}
