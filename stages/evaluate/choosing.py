"""Choosing among a fold's candidate models by their outputs for its validation patients. No test output is read."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.parts import Outputs, output_scale
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.scores.metrics import resampled

CLEARLY_BEHIND, SURE, DRAWS = 0.05, 0.95, 200


def best_candidate(scores: Sequence[float | None], losses: Sequence[float | None]) -> int:
    """Settings change what a loss means, so it only breaks the ties that a few patients' scores often have."""
    ranks = [(score is None, -(score or 0), loss or 0) for score, loss in zip(scores, losses, strict=True)]
    return ranks.index(min(ranks))


def worth_averaging(task: Task, candidates: Sequence[Scored]) -> list[int]:
    """Keep all but those that are clearly behind the best, and surely so when the patients are resampled.

    Weights that are fitted to a small validation part do worse than none. Yet a model that has missed a small lesion
    would only add noise to those that found it.
    """
    scores = np.stack([resampled(task.scoring, [each], 0, DRAWS)[task.scoring.headline][0] for each in candidates])
    gaps = scores[np.nan_to_num(scores[:, 0], nan=-np.inf).argmax()] - scores
    behind = (gaps[:, 0] > CLEARLY_BEHIND) & ((gaps[:, 1:] <= 0).mean(1) <= 1 - SURE)
    return np.flatnonzero(~behind).tolist()


def averaged(task: Task, members: Sequence[Outputs]) -> tuple[Outputs, list[tuple[float, float]]]:
    """Return the mean of the parts that all members have, and the mean and scale that were taken off each."""
    moves = [output_scale(task, member) for member in members]

    def mean(part: str) -> list[float]:
        moved = [(np.array(each[part]) - centre) / scale for each, (centre, scale) in zip(members, moves, strict=True)]
        return np.mean(moved, axis=0).tolist()

    return {part: mean(part) for part in ("test", "validation", "train")}, moves


def usual_members(folds: Sequence[Sequence[Row]]) -> list[int]:
    """Return those that at least half of the folds used, or else those that most did."""
    shares = np.mean([[row["used"] for row in rows] for rows in folds], axis=0)
    return np.flatnonzero(shares >= min(0.5, shares.max())).tolist()


def best_overall(folds: Sequence[Sequence[Row]]) -> int:
    """Return the trial with the best mean validation score, of those that have one in the most folds."""
    scores = np.array([[row["validation_score"] for row in rows] for rows in folds], float)
    wins = np.sum([[row["used"] for row in rows] for rows in folds], axis=0)
    return int(np.lexsort((-wins, -np.nansum(scores, axis=0), np.isnan(scores).sum(0)))[0])


def used_text(candidates: Sequence[Row]) -> str:
    """Name the members of an average, or the settings of the best trial."""

    def named(row: Row) -> str:
        values = ", ".join(f"{name} = {value}" for name, value in row.items() if "." in name)
        return f"{row['aggregator']} ({values})".removesuffix(" ()") if "aggregator" in row else values

    return ", ".join(named(row) for row in candidates if row["used"])
