"""A screen's table: each target's score, with its p-value corrected for the number of targets."""

from collections.abc import Mapping
from typing import Any

from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.external import EXTERNAL
from wsi_pipeline.stages.evaluate.predictions import COVARIATES, Row
from wsi_pipeline.stages.evaluate.scores.intervals import adjusted, interval_cells

FEWEST_CASES = 5
COLUMNS = ("target", "patients", "slides", "counts", "metric", "score", "ci_low", "ci_high", "p", "q", "note")


def cohort_cells(task: Task, cohort: Cohort) -> Row:
    """Return the cells that describe one target's cohort."""
    return {
        "patients": len({sample.patient for sample in cohort.samples}),
        "slides": sum(len(sample.slides) for sample in cohort.samples),
        "counts": task.outcome.describe_outcomes(cohort),
    }


def score_cells(task: Task, scores: Mapping[str, Any]) -> Row:
    """Return one target's score from its metrics.json, and its one-sided test: against chance, or any covariates."""
    scoring = task.scoring
    metrics = scores["metrics"]
    headline = metrics[scoring.headline]
    cells: Row = {"metric": scoring.headline, "score": headline["mean"], **interval_cells(headline["ci95"])}
    if scoring.tested != scoring.headline:
        cells[scoring.tested] = metrics[scoring.tested]["mean"]
    if "site_check" in scores:
        cells["by_site"] = scores["site_check"]["by_site"]
    for cohort, held_out in scores.get(EXTERNAL, {}).items():
        cells[f"{EXTERNAL}_{cohort}"] = held_out.get(scoring.headline, {}).get("mean")
    if "gain" not in scores:
        return cells | {"p": headline["p"]}

    gain = scores["gain"][f"over_{COVARIATES}"][scoring.headline]
    p = None
    if gain["p"] is not None:
        p = gain["p"] / 2 if gain["mean"] > 0 else 1 - gain["p"] / 2
    return cells | {"p": p, "gain_over_covariates": gain["mean"]}


def screen_rows(cells: Mapping[str, Row]) -> list[Row]:
    """Return a row for each target's `cells`, with Benjamini and Hochberg's q over the targets that were tested."""
    rows: list[Row] = [dict.fromkeys(COLUMNS) | {"target": target} | found for target, found in cells.items()]
    return [row | {"q": q} for row, q in zip(rows, adjusted([row["p"] for row in rows], "fdr_bh"), strict=True)]
