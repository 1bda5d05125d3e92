"""Choosing among a fold's candidate models by their outputs for its validation patients. No test output is read."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.combining import OutputScale
from wsi_pipeline.stages.evaluate.parts import Outputs, output_scale
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.scores.metrics import resampled

CLEARLY_BEHIND = 0.05
SURE = 0.95
DRAWS = 200


def best_candidate(scores: Sequence[float | None], losses: Sequence[float | None]) -> int:
    """Return the place of the best validation score.

    Settings change what a loss means, so it only breaks the ties that a few patients' scores often have.
    """
    ranks = [(score is None, -(score or 0), loss or 0) for score, loss in zip(scores, losses, strict=True)]
    return ranks.index(min(ranks))


def worth_averaging(task: Task, candidates: Sequence[Scored]) -> list[int]:
    """Return the places of all but those that are clearly behind the best, and surely so when patients are resampled.

    Weights that are fitted to a small validation part do worse than none. Yet a model that has missed a small lesion
    would only add noise to those that found it.
    """
    headline = task.scoring.headline
    scores = np.stack([resampled(task.scoring, [rows], 0, DRAWS)[headline][0] for rows in candidates])
    best = np.nan_to_num(scores[:, 0], nan=-np.inf).argmax()
    gaps = scores[best] - scores
    clearly_behind = gaps[:, 0] > CLEARLY_BEHIND
    surely_behind = (gaps[:, 1:] <= 0).mean(1) <= 1 - SURE
    return np.flatnonzero(~(clearly_behind & surely_behind)).tolist()


def averaged(task: Task, members: Sequence[Outputs]) -> tuple[Outputs, list[OutputScale]]:
    """Return the members' mean outputs, and the scale that was taken off each member's first."""
    scales = [output_scale(task, member) for member in members]
    means = {}
    for part in ("test", "validation", "train"):
        standard = [scale.take_off(np.array(member[part])) for member, scale in zip(members, scales, strict=True)]
        means[part] = np.mean(standard, axis=0).tolist()
    return means, scales


def usual_members(folds: Sequence[Sequence[Row]]) -> list[int]:
    """Return the candidates that at least half of the folds used, or else those that most did."""
    shares = np.mean([[row["used"] for row in rows] for rows in folds], axis=0)
    return np.flatnonzero(shares >= min(0.5, shares.max())).tolist()


def best_overall(folds: Sequence[Sequence[Row]]) -> int:
    """Return the trial with the best mean validation score, of those that have one in the most folds."""
    scores = np.array([[row["validation_score"] for row in rows] for rows in folds], float)
    wins = np.sum([[row["used"] for row in rows] for rows in folds], axis=0)
    return int(np.lexsort((-wins, -np.nansum(scores, axis=0), np.isnan(scores).sum(0)))[0])


def used_text(candidates: Sequence[Row]) -> str:
    """Name the members of an average, or the settings of the best trial."""
    return ", ".join(_candidate_name(row) for row in candidates if row["used"])


def _candidate_name(row: Row) -> str:
    settings = ", ".join(f"{name} = {value}" for name, value in row.items() if "." in name)
    if "aggregator" not in row:
        return settings
    return f"{row['aggregator']} ({settings})" if settings else row["aggregator"]
