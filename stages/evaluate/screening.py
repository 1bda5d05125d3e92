"""Many targets in one table, corrected for their number."""

from collections.abc import Mapping, Sequence

from wsi_pipeline.stages.cohort.samples import Cohort, one_each
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.predictions import Predictions, Row
from wsi_pipeline.stages.evaluate.scores.intervals import above_chance, adjusted, paired_difference, summarise

FEWEST_CASES = 5
COLUMNS = ("target", "patients", "slides", "counts", "metric", "score", "ci_low", "ci_high", "p", "q", "note")


def cohort_cells(task: Task, cohort: Cohort) -> Row:
    slides = sum(len(sample.slides) for sample in cohort.samples)
    return {
        "patients": len(one_each(cohort.samples)),
        "slides": slides,
        "counts": task.outcome.describe_outcomes(cohort),
    }


def score_cells(task: Task, predictions: Predictions) -> Row:
    """The test is one-sided: against chance or, with covariates, against those alone."""
    folds, inflation, metric = predictions.scored(task.scoring), predictions.inflation, task.scoring.headline
    score = summarise(task.scoring, folds, inflation=inflation)[metric]
    cells = {
        "metric": metric,
        "score": score["mean"],
        **dict(zip(("ci_low", "ci_high"), score["ci95"] or (), strict=False)),
    }
    if not predictions.covariates:
        return cells | {"p": above_chance(task.scoring, folds, inflation)}
    gain = paired_difference(
        task.scoring, folds, predictions.alone("covariates").scored(task.scoring), inflation=inflation
    )[metric]
    p = gain["p"] and (gain["p"] / 2 if gain["mean"] > 0 else 1 - gain["p"] / 2)
    return cells | {"p": p, "gain_over_covariates": gain["mean"]}


def screen_rows(cells: Mapping[str, Row]) -> list[Row]:
    """Add Benjamini and Hochberg's q over the targets that were tested."""
    rows: Sequence[Row] = [dict.fromkeys(COLUMNS) | {"target": target} | found for target, found in cells.items()]
    return [row | {"q": q} for row, q in zip(rows, adjusted([row["p"] for row in rows], "fdr_bh"), strict=True)]
