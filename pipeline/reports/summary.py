"""A finished run in the terminal: its scores, and where its files are."""

from collections.abc import Sequence

from wsi_pipeline.models.card import before_and_after
from wsi_pipeline.models.derived import derived_place
from wsi_pipeline.models.run_records import (
    CalibrationRecord,
    CohortsRecord,
    Derived,
    ExploreRecord,
    QualityRecord,
    RepeatedRecord,
    ScreenRecord,
    SelectRecord,
)
from wsi_pipeline.models.runs import (
    CALIBRATION,
    CANDIDATES,
    EMBEDDINGS,
    FINAL,
    QUALITY,
    REGIONS,
    SELECTION,
    SHARES,
    ComparisonRun,
    Run,
    ScoredRun,
)
from wsi_pipeline.models.training.learning_curve import LEARNING_CURVE, LearningCurveRecord
from wsi_pipeline.reports.patterns.summary import print_patterns, print_selection
from wsi_pipeline.reports.predictions import held_out_warnings
from wsi_pipeline.runner.console import printable, say, shown, table, warn
from wsi_pipeline.runner.records import Json
from wsi_pipeline.stages.common.errors import listing
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.choosing import used_text
from wsi_pipeline.stages.evaluate.comparison import by_cohort, comparison_tables
from wsi_pipeline.stages.evaluate.external import EXTERNAL, score_table, scored_patients
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.results import chance_note, left_out_note
from wsi_pipeline.stages.evaluate.sites import site_check_table, site_check_text

LISTED = (
    "comparison.csv",
    "external_comparison.csv",
    "screen.csv",
    CALIBRATION,
    EMBEDDINGS,
    QUALITY,
    SHARES,
    SELECTION,
    "predictions.csv",
    "effects.csv",
    "external.csv",
    "external_predictions.csv",
    CANDIDATES,
)


def print_summary(run: Run) -> None:
    """Show a run's table or scores, and list the files to look at."""
    record = run.record
    files = [name for name in LISTED if name in record.files]
    if isinstance(record, RepeatedRecord):
        _say_repeats(run)
    elif isinstance(run, ComparisonRun):
        _print_comparison(run)
    elif isinstance(record, CohortsRecord):
        say(f"{run.task.scoring.headline}, as the mean ± SD over the folds:")
        print(table(record.cells[0], record.cells[1:]))
        files += [name for name in record.files if name.startswith("table.")]
    elif isinstance(record, ScreenRecord):
        is_mixed = len({row["metric"] for row in record.table} - {None}) > 1
        rows = [_screen_cells(row, names_metric=is_mixed) for row in record.table]
        headline = "score" if is_mixed else run.task.scoring.headline
        print(table(["target", "patients", f"{headline} (95% CI)", "p", "q", ""], rows))
    elif isinstance(record, QualityRecord):
        from wsi_pipeline.reports.quality import print_quality  # It loads the slide readers.

        print_quality(record)
    elif isinstance(record, ExploreRecord):
        print_patterns(run)
    elif isinstance(record, SelectRecord):
        print_selection(run)
        files.append(REGIONS)
    elif isinstance(run, ScoredRun):
        _say_scores(run)
    elif isinstance(record, CalibrationRecord):
        head, *rows = before_and_after(record.table)
        say(f"{run.name}, on the local patients. The figures after calibration are cross-validated.")
        say(table(head, rows))
    if "model/model.json" in record.files:
        files.append("model")
    if derived_place(run, FINAL).read_record(Derived):
        files.append(FINAL)
    if derived_place(run, LEARNING_CURVE).read_record(LearningCurveRecord):
        files.append(f"{LEARNING_CURVE}.csv")
    say("Results:" + "".join(f"\n  {shown(run.path / name)}" for name in (*files, "report.html")))


def _print_comparison(run: ComparisonRun) -> None:
    record = run.record
    headline = run.task.scoring.headline
    for name, description in record.feature_sets.items():
        say(f"Features {name}: {description or 'made like the others'}")
    blocks = [table(head, rows) for head, *rows in comparison_tables(record.table, headline)]
    for cohort, own in by_cohort(record.external).items():
        first, *others = (table(head, rows) for head, *rows in comparison_tables(own, headline))
        blocks += [f"Held-out {printable(cohort)}:\n{first}", *others]
    print("\n\n".join(blocks))
    if record.site_checks:
        head, *rows = site_check_table(run.task, record.site_checks)
        say(table(head, rows))
    members = [member for runs in run.members().values() for member in runs] if record.external else []
    for note in dict.fromkeys(note for member in members for note in held_out_warnings(member)):
        warn(note)


def _say_scores(run: ScoredRun) -> None:
    scores = run.scores().model_dump()
    if scores["metrics"]:
        say(f"{run.name}, on {run.record.unseen}:")
    _say_metrics(run.task, scores)
    if run.held_out:
        head, *rows = score_table(scores, scored_patients(run.predictions))
        say(f"External validation, with 95% intervals:\n{table(head, rows)}")
        for note in held_out_warnings(run):
            warn(note)
    for part in run.record.parts:
        if part.candidates:
            say(f"Fold {part.name} uses {used_text(part.candidates)}.")


def _say_repeats(run: Run[RepeatedRecord]) -> None:
    scores = run.scores().model_dump()
    say(f"{run.name}, over {len(scores['seeds'])} seeds, on {run.record.unseen}:")
    _say_metrics(run.task, scores)
    for cohort, metrics in scores.get(EXTERNAL, {}).items():
        if headline := metrics.get(run.task.scoring.headline):
            say(f"Held-out {cohort}: {run.task.scoring.headline} {_estimate(headline['mean'], headline['ci95'])}")
    say(f"Each seed's model and report are in its own run: {listing(list(run.record.member_keys()))}")


def _say_metrics(task: Task, scores: Json) -> None:
    headline = task.scoring.headline
    for name, metric in scores["metrics"].items():
        say(f"  {name:<18} {_estimate(metric['mean'], metric['ci95'])}")
    if against_chance := chance_note(task.scoring, scores["metrics"]):
        say(f"  {against_chance}")
    if left_out := left_out_note(scores["metrics"]):
        say(f"  {left_out}")
    for source, metrics in scores.get("parts", {}).items():
        alone = metrics[headline]
        gain = scores["gain"][f"over_{source}"][headline]
        gained = _estimate(gain["mean"], gain["ci95"]) + ("" if gain["p"] is None else f", p = {gain['p']:.2g}")
        say(f"  {source + ' alone':<18} {_estimate(alone['mean'], alone['ci95'])}; both gain {gained}")
    if "site_check" in scores:
        heading, *findings = site_check_text(task, scores["site_check"])
        say("\n  ".join([f"{heading}:", *findings]))


def _estimate(mean: float | None, interval: Sequence[float] | None) -> str:
    around = " (95% CI {:.3f} to {:.3f})".format(*interval) if interval else ""
    return "undefined" if mean is None else f"{mean:.3f}{around}"


def _screen_cells(row: Row, names_metric: bool) -> list[str]:
    interval = None if row["ci_low"] is None else (row["ci_low"], row["ci_high"])
    score = "" if row["score"] is None else _estimate(row["score"], interval).replace("95% CI ", "")
    if score and names_metric:
        score = f"{row['metric']} {score}"
    tests = ["" if row[name] is None else f"{row[name]:.2g}" for name in ("p", "q")]
    return [row["target"], str(row["patients"] or ""), score, *tests, row["note"] or ""]
