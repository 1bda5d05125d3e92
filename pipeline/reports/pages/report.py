"""report.html: one file that shows a run's cohort, scores, mistakes and methods, and works offline."""

from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any, NamedTuple

from wsi_pipeline.models.card import Section, before_and_after, card_sections
from wsi_pipeline.models.run_records import (
    Account,
    CalibrationRecord,
    ClassifiedRecord,
    CohortsRecord,
    PredictionRecord,
    QualityRecord,
    RepeatedRecord,
    ScreenRecord,
)
from wsi_pipeline.models.runs import FINAL, ComparisonRun, Run, ScoredRun, own_model
from wsi_pipeline.reports.maps.run_models import WITHOUT_ATTENTION, PredictedBag, RunModels, tile_layouts
from wsi_pipeline.reports.maps.slide_pictures import SlidePictures
from wsi_pipeline.reports.pages.charts import run_charts
from wsi_pipeline.reports.pages.patterns import classified_page
from wsi_pipeline.reports.pages.quality import quality_page
from wsi_pipeline.reports.pages.rendering import data_uri, render
from wsi_pipeline.reports.predictions import (
    describe_target,
    held_out_warnings,
    list_mistakes,
    list_predictions,
    mistake_rule,
    slides_left_out,
)
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.characteristics import characteristics, characteristics_by_cohort
from wsi_pipeline.stages.evaluate.choosing import used_text
from wsi_pipeline.stages.evaluate.comparison import by_cohort, comparison_tables
from wsi_pipeline.stages.evaluate.drawing import picture
from wsi_pipeline.stages.evaluate.external import (
    DETAILS,
    EXTERNAL,
    estimate_text,
    score_table,
    scored_patients,
    with_development,
)
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.results import chance_note, left_out_note
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.evaluate.sites import site_check_table, site_check_text
from wsi_pipeline.stages.explain import methods
from wsi_pipeline.stages.explain.heatmap import heatmap_thumbnail
from wsi_pipeline.stages.explain.pixels import as_jpeg

MOST_ROWS = 20_000
MOST_MISTAKES = 6


class Figure(NamedTuple):
    """A picture in the page. `source` is a data URI, or empty if there is only the caption."""

    title: str
    source: str
    caption: str = ""


def report_files(
    run: Run[Any], account: Account, comparison: list[Row], experiments: Mapping[str, bytes]
) -> dict[str, bytes | str]:
    """Return the page, and each of its charts as an SVG beside the CSV of its numbers, by file name.

    Args:
        run: A run of any kind.
        account: What became of the slides that the command was given.
        comparison: The table of a comparison that the run is, or is in.
        experiments: The PNG of each of `explain`'s experiments, by name.
    """
    files: dict[str, bytes | str] = {}
    page: dict[str, Any] = {"title": run.name, "run": run.record, "account": account}
    for section, charts in run_charts(run).items():
        page[section] = []
        for chart in charts:
            svg = picture(chart, "svg")
            files[f"figures/{chart.name}.svg"] = svg
            files[f"figures/{chart.name}.csv"] = write_csv(chart.numbers())
            page[section].append(Figure(chart.axes[0].get_title(), data_uri(svg, "image/svg+xml")))

    if isinstance(run, ScoredRun | ComparisonRun):
        page |= _about_the_models(run, account, comparison)
        page["experiments"] = [Figure(name, data_uri(png, "image/png")) for name, png in experiments.items()]
        if isinstance(run, ScoredRun):
            page |= _about_the_predictions(run)
            files["figures/cohort.csv"] = write_csv(_characteristics(run))
            template = "predictions.html"
        elif isinstance(run.record, RepeatedRecord):
            page |= _about_the_seeds(run)
            template = "repeats.html"
        else:
            template = "report.html"
        files["report.html"] = render(template, **page)
    elif isinstance(run.record, CalibrationRecord):
        card = card_sections(own_model(run).record)
        files["report.html"] = render("calibration.html", **page, table=before_and_after(run.record.table), card=card)
    elif isinstance(run.record, CohortsRecord):
        files["report.html"] = render("cohorts.html", **page, headline=run.task.scoring.headline)
    elif isinstance(run.record, ScreenRecord):
        columns = [name for name in _column_names(run.record.table) if name != "note"]
        files["report.html"] = render("screen.html", **page, columns=columns)
    elif isinstance(run.record, QualityRecord):
        files["report.html"] = quality_page(run, page)
    elif isinstance(run.record, ClassifiedRecord):
        files["report.html"] = classified_page(run, page)
    else:
        files["report.html"] = render("embeddings.html", **page)
    return files


def _about_the_models(run: ScoredRun | ComparisonRun, account: Account, comparison: list[Row]) -> dict[str, Any]:
    """Return the values of report.html, which a comparison and a single model share."""
    record = run.record
    headline = run.task.scoring.headline
    external = by_cohort(run.record.external) if isinstance(run, ComparisonRun) else {}
    checks = run.record.site_checks if isinstance(run, ComparisonRun) else {}
    sections = record.features.settings | record.settings
    settings = {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
    return {
        "target": describe_target(run),
        "headline": headline,
        "left_out": slides_left_out(account.flow),
        "comparison": comparison_tables(comparison, headline) if comparison else [],
        "held_out_comparisons": {cohort: comparison_tables(rows, headline) for cohort, rows in external.items()},
        "site_checks": site_check_table(run.task, checks) if checks else [],
        "methods": _methods(run),
        "version": metadata.version("wsi-pipeline"),
        "settings": settings | record.features.identity.model_dump(exclude_none=True) | record.versions,
    }


def _about_the_predictions(run: ScoredRun) -> dict[str, Any]:
    """Return the values that predictions.html adds to report.html."""
    metrics = run.scores().model_dump()
    predictions = list_predictions(run)
    confidence = ""
    if "confidence" in metrics:
        confidence = run.task.presenting.confidence_text(metrics["confidence"], run.record.classes)
    return {
        "metrics": metrics,
        "confidence": confidence,
        "site_check": site_check_text(run.task, metrics["site_check"]) if "site_check" in metrics else [],
        "external": _about_the_held_out(run, metrics) if run.held_out else None,
        "against_chance": chance_note(run.task.scoring, metrics["metrics"]),
        "unscored": left_out_note(metrics["metrics"]),
        "card": _card(run),
        "used": {part.name: used_text(part.candidates) for part in run.record.parts if part.candidates},
        "mistakes": _worst_mistakes(run),
        "has_attention": run.record.settings["network"]["aggregator"] not in WITHOUT_ATTENTION,
        "mistake_count": sum(prediction.is_mistake for prediction in predictions),
        "mistake_rule": mistake_rule(run),
        "predictions": predictions[:MOST_ROWS],
        "columns": _column_names([prediction.row for prediction in predictions]),
        "rows_left_out": max(0, len(predictions) - MOST_ROWS),
        "unfamiliar": [prediction.bag for prediction in predictions if prediction.is_unfamiliar],
    }


def _about_the_seeds(run: Run[Any]) -> dict[str, Any]:
    """Return the values that repeats.html adds to report.html."""
    scores = run.scores().model_dump()
    cohorts = with_development(scores["metrics"], scores.get(EXTERNAL, {}))
    head = list(cohorts) if EXTERNAL in scores else ["Mean (95% CI)"]
    rows = [[name, *(estimate_text(metrics.get(name)) for metrics in cohorts.values())] for name in scores["metrics"]]
    return {
        "site_check": site_check_text(run.task, scores["site_check"]) if "site_check" in scores else [],
        "repeated_scores": [["Metric", *head], *rows],
        "against_chance": chance_note(run.task.scoring, scores["metrics"]),
    }


def _about_the_held_out(run: ScoredRun, scores: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of external.html."""
    rows = _characteristics(run)
    lines = []
    for name, details in scores[DETAILS].items():
        if "confidence" in details:
            lines.append(f"{name}: {run.task.presenting.confidence_text(details['confidence'], run.record.classes)}")
    return {
        "scores": score_table(scores, scored_patients(run.predictions)),
        "lines": lines,
        "notes": held_out_warnings(run),
        "characteristics": [list(rows[0]), *(list(row.values()) for row in rows)],
    }


def _characteristics(run: ScoredRun) -> list[Row]:
    if run.held_out:
        return characteristics_by_cohort(run.task, with_development(run.predictions, run.held_out))
    return characteristics(run.task, run.predictions)


def _card(run: ScoredRun) -> list[Section]:
    """Whoever predicts with a model may have been sent it, and never have seen its training's report."""
    if isinstance(run.record, PredictionRecord):
        with suppress(Damaged):  # The predictions stand even if their model has since been removed.
            return card_sections(run.saved_model().record)
    return []


def _column_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _worst_mistakes(run: ScoredRun) -> list[Figure]:
    models = RunModels(run, "cpu")
    figures = []
    for mistake in list_mistakes(run)[:MOST_MISTAKES]:
        bag = PredictedBag(mistake.part, mistake.row)
        try:
            figures.append(Figure(bag.sample.id, _heatmap(models, bag), mistake.caption))
        except (Damaged, UsageError) as error:
            figures.append(Figure(bag.sample.id, "", f"{mistake.caption}. No heatmap: {error}"))
    return figures


def _heatmap(models: RunModels, bag: PredictedBag) -> str:
    """Return the attention on a bag's most attended slide, over its stored preview. No slide is read."""
    run = models.run
    if any(layout.coords is None for layout in tile_layouts(run, bag.sample).values()):
        return ""
    attention = max(models.attention(bag).values(), key=lambda slide: slide.weights.sum())
    tiles = SlidePictures(run.folder, attention.id, run.bags.store(attention.id).record).tile_map(attention)
    return data_uri(as_jpeg(heatmap_thumbnail(tiles)), "image/jpeg") if tiles else ""


def _methods(run: ScoredRun | ComparisonRun) -> str:
    record = run.record
    if isinstance(run, ComparisonRun):
        members = run.members()
        models = [_method(runs[0], name) for name, runs in members.items()]
        seeds = max(len(runs) for runs in members.values())
        records = [runs[0].record for runs in members.values()]
    else:
        models = [_method(run)]
        seeds = 1
        records = [run.record]

    sets = {own.features.name: own.features for own in records}
    sentences = []
    for name, features in sets.items():
        made = methods.features_text(
            features.width, features.identity.model_dump(), features.settings, features.tissue_finder
        )
        sentences += [f"Feature set {name}: {made}" if len(sets) > 1 else made, *methods.regions_text(features.masks)]
    if isinstance(records[0], PredictionRecord):
        sentences += map(methods.prediction_text, models)
    else:
        design = methods.CrossValidation(
            level=record.level,
            split=SplitSettings(**record.settings["split"]),
            patients_known=record.patients_known,
            by_site=bool(record.settings["labels"]["site_column"]),
            seeds=seeds,
        )
        sentences += methods.training_text(run.task, models, design)
        if design.split.holdout:
            sentences.append(methods.holdout_text(design.split.holdout))
        if isinstance(run, ScoredRun) and "site_check" in run.scores().model_dump():
            sentences.append(methods.SITE_CHECK)
    if isinstance(run, ComparisonRun) or run.scored():
        sentences += methods.statistics_text(
            run.task,
            evidence=EvidenceSettings(**record.settings["evidence"]),
            covariates=record.covariates,
            corrected=record.corrected,
            compared=record.kind == "compare",
        )
        if record.kind != "compare":
            is_permuted = record.kind != "predict" and models[0].network.reads_only_the_mean and not record.covariates
            sentences.append(methods.PERMUTED if is_permuted else methods.AGAINST_CHANCE)
    return " ".join([*sentences, f"The analysis used wsi-pipeline {record.versions['wsi-pipeline']}."])


def _method(run: ScoredRun, name: str | None = None) -> methods.Method:
    settings = run.record.settings
    return methods.Method(
        network=NetworkSettings(**settings["network"]),
        train=TrainSettings(**settings["train"]),
        name=name,
        tune=settings.get("tune"),
        is_final=FINAL in settings,
    )
