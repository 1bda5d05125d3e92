"""A run's charts, by the section of its report."""

from wsi_pipeline.models.model_records import MEAN_FEATURES
from wsi_pipeline.models.run_records import (
    CalibrationRecord,
    CohortsRecord,
    ExploreRecord,
    QualityRecord,
    ScreenRecord,
    SelectRecord,
    TrainingRecord,
)
from wsi_pipeline.models.runs import EMBEDDINGS, ComparisonRun, Run, ScoredRun, paired_held_out, paired_members
from wsi_pipeline.models.training.learning_curve import learning_curves
from wsi_pipeline.reports.pages.patterns import slide_maps
from wsi_pipeline.reports.predictions import slides_left_out
from wsi_pipeline.runner.records import Json
from wsi_pipeline.stages.evaluate.charts.cohorts import calibration_charts, flow_chart, for_cohort, site_check_chart
from wsi_pipeline.stages.evaluate.charts.common import headline_chart, learning_charts, result_charts, score_charts
from wsi_pipeline.stages.evaluate.charts.forest import forest_chart
from wsi_pipeline.stages.evaluate.charts.learning_curve import learning_curve_chart
from wsi_pipeline.stages.evaluate.comparison import Contenders, folds_of
from wsi_pipeline.stages.evaluate.drawing import Chart, short
from wsi_pipeline.stages.evaluate.external import EXTERNAL, with_development
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.explain.cohort_map import cohort_maps
from wsi_pipeline.stages.tasks.catalogue import TASKS


def run_charts(run: Run) -> dict[str, list[Chart]]:
    if isinstance(run, ScoredRun):
        return _scored_charts(run)
    if isinstance(run, ComparisonRun):
        return _comparison_charts(run)
    if isinstance(run.record, CalibrationRecord | CohortsRecord | QualityRecord | SelectRecord):
        return {}
    if isinstance(run.record, ExploreRecord):
        return {"maps": slide_maps(run)}
    if isinstance(run.record, ScreenRecord):
        return {"charts": _screen_charts(run.record.table, run.task.scoring.headline)}
    vectors = run.stored.array(EMBEDDINGS)["embeddings"]
    return {"maps": cohort_maps(vectors, run.record.samples, TASKS.get(run.record.task))}


def _scored_charts(run: ScoredRun) -> dict[str, list[Chart]]:
    histories = [part.history for part in run.record.parts if part.history]
    kept = [part.best_epoch for part in run.record.parts if part.best_epoch]
    scores = run.scores().model_dump()
    return {
        **(_external_charts(run, scores) if run.held_out else {}),
        "site_charts": [site_check_chart(run.task, scores["site_check"])] if "site_check" in scores else [],
        "estimates": score_charts(run.task, run.predictions, scores),
        "charts": result_charts(run.task, run.predictions),
        "learning_curve": _learning_curve(run),
        "learning": learning_charts(run.task.scoring.headline, histories, kept) if histories else [],
        "maps": _mean_feature_maps(run),
    }


def _external_charts(run: ScoredRun, scores: Json) -> dict[str, list[Chart]]:
    task = run.task
    flow = run.record.flow
    cohorts = with_development(run.predictions, run.held_out)
    scored = {name: predictions for name, predictions in cohorts.items() if predictions.scored_parts}
    metrics = {name: own for name, own in with_development(scores["metrics"], scores[EXTERNAL]).items() if own}
    held_out = {slide for slides in flow.held_out.values() for slide in slides}
    left_out = {reason: len(slides) for reason, slides in slides_left_out(flow).items() if not held_out & set(slides)}
    return {
        "external_wide": [
            flow_chart(task, flow.given, left_out, cohorts),
            headline_chart(task, "external_scores", "Scores by cohort", "cohort", metrics),
            task.presenting.cohorts_chart(scored),
        ],
        "external_charts": calibration_charts(task, scored),
    }


def _comparison_charts(run: ComparisonRun) -> dict[str, list[Chart]]:
    members = run.members()
    name, title = ("seeds", "Seeds") if run.record.kind == "seeds" else ("comparison", "Models")
    rows = _headline_rows(run, run.record.table)
    estimates = [_forest(run, name, title, rows, [row["model"] for row in rows])]
    charts = _models_together(run, paired_members(members))
    if run.record.external:
        rows = _headline_rows(run, run.record.external)
        labels = [f"{short(row['cohort'], 12)}: {row['model']}" for row in rows]
        estimates.append(_forest(run, "external_comparison", "Models on the held-out cohorts", rows, labels))
        for cohort, models in paired_held_out(members).items():
            for chart in _models_together(run, models):
                charts.append(for_cohort(chart, cohort, charts))
    return {
        "estimates": estimates,
        "charts": charts,
        "learning_curve": _learning_curve(run),
        "learning": [],
        "maps": [],
    }


def _headline_rows(run: ComparisonRun, table: list[Row]) -> list[Row]:
    columns = ("cohort", "model", "mean", "ci_low", "ci_high")
    rows = [row for row in table if row["metric"] == run.task.scoring.headline]
    return [{name: row[name] for name in columns if name in row} for row in rows]


def _models_together(run: ComparisonRun, models: Contenders) -> list[Chart]:
    evidence = EvidenceSettings(**run.record.settings["evidence"])
    return run.task.presenting.comparison_charts(folds_of(run.task, models), run.record.classes, evidence)


def _learning_curve(run: Run) -> list[Chart]:
    curves = learning_curves(run)
    return [learning_curve_chart(run.task.scoring, curves)] if curves else []


def _screen_charts(table: list[Row], first: str) -> list[Chart]:
    """Draw the targets that have each metric. The chart of the `first` metric also lists those that were not scored."""
    ranked = sorted(table, key=lambda row: (row["score"] is None, -(row["score"] or 0)))
    charts = []
    for scoring in (task.scoring for task in TASKS.values()):
        if rows := [row for row in ranked if (row["metric"] or first) == scoring.headline]:
            name = "screen" if scoring.headline == first else f"screen_{scoring.headline}"
            axis = f"{scoring.headline_title} (95% CI)"
            targets = [row["target"] for row in rows]
            charts.append(forest_chart(name, "Screen", axis, rows, targets, "score", scoring.chance))
    return charts


def _forest(run: Run, name: str, title: str, rows: list[Row], labels: list[str], value: str = "mean") -> Chart:
    scoring = run.task.scoring
    return forest_chart(name, title, f"{scoring.headline_title} (95% CI)", rows, labels, value, scoring.chance)


def _mean_feature_maps(run: ScoredRun) -> list[Chart]:
    """Folds' own embeddings lie in different spaces, and have seen the labels. The features have not."""
    if not isinstance(run.record, TrainingRecord) or not run.record.samples:
        return []
    return cohort_maps(run.stored.array(MEAN_FEATURES), run.record.samples, run.task)
