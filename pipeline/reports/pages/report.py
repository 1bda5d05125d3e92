"""report.html: one file that shows a run's cohort, scores, evidence and settings, offline."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from wsi_pipeline.models.run_records import Account, Flow, PredictionRecord, ScreenRecord
from wsi_pipeline.models.runs import FINAL, ComparisonRun, Run, ScoredRun
from wsi_pipeline.reports.maps.attending import Attender
from wsi_pipeline.reports.maps.scenes import Scene
from wsi_pipeline.reports.pages.charts import run_charts
from wsi_pipeline.reports.pages.rendering import data_uri, render
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.characteristics import characteristics
from wsi_pipeline.stages.evaluate.choosing import used_text
from wsi_pipeline.stages.evaluate.comparison import comparison_cells
from wsi_pipeline.stages.evaluate.drawing import picture
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.results import prediction_rows
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.explain.heatmap import single_heatmap
from wsi_pipeline.stages.explain.methods import CrossValidation, Method, features_text, methods_paragraph
from wsi_pipeline.stages.explain.tests_used import statistics_text
from wsi_pipeline.stages.explain.verdicts import worst_mistakes

MOST_ROWS = 20_000


def report_files(
    run: Run, account: Account, comparison: list[Row], explained: Mapping[str, bytes]
) -> dict[str, bytes | str]:
    """Return the page, and each of its charts as an SVG beside the CSV of its numbers."""
    charts, record, common = run_charts(run), run.record, {"title": run.name, "run": run.record, "account": account}
    pictures = {section: list(map(_embedded, found)) for section, found in charts.items()}
    files: dict[str, bytes | str] = {}
    for chart in (chart for found in charts.values() for chart in found):
        chart.set_layout_engine("none")  # It was laid out for the page already.
        files |= {
            f"figures/{chart.name}.svg": picture(chart, "svg"),
            f"figures/{chart.name}.csv": write_csv(chart.numbers()),
        }
    if isinstance(record, ScreenRecord):
        columns = list(dict.fromkeys(name for row in record.table for name in row if name != "note"))
        return files | {"report.html": render("screen.html", **common, **pictures, columns=columns)}
    if not isinstance(run, ScoredRun | ComparisonRun):
        return files | {"report.html": render("embeddings.html", **common, **pictures)}
    if isinstance(run, ScoredRun):
        files["figures/cohort.csv"] = write_csv(characteristics(run.task, run.predictions))
    return files | {"report.html": _page(run, account, comparison, explained, pictures)}


def _page(
    run: ScoredRun | ComparisonRun,
    account: Account,
    comparison: list[Row],
    explained: Mapping[str, bytes],
    pictures: Mapping[str, object],
) -> str:
    task, record = run.task, run.record
    scored = run if isinstance(run, ScoredRun) else None
    metrics = scored.scores().model_dump() if scored else {"metrics": {}}
    rows = prediction_rows(task, scored.predictions) if scored else []
    parts = scored.record.parts if scored else []
    sections = record.features.settings | record.settings
    return render(
        "report.html",
        title=run.name,
        run=record,
        account=account,
        headline=task.scoring.headline,
        adjusted=all("p_adjusted" in row for row in comparison),
        flow=_flow(account.flow),
        metrics=metrics,
        confidence=task.presenting.confidence_text(metrics["confidence"], record.classes)
        if "confidence" in metrics
        else "",
        is_wrong=task.presenting.is_wrong,
        comparison=[comparison_cells(row) for row in comparison if row["metric"] == task.scoring.headline],
        **pictures,
        explained={name: data_uri(chart, "image/png") for name, chart in explained.items()},
        used={part.name: used_text(part.candidates) for part in parts if part.candidates},
        mistakes=_mistakes(scored) if scored else [],
        rows=rows[:MOST_ROWS],
        columns_of_rows=list(dict.fromkeys(name for row in rows for name in row)),
        rows_left_out=max(0, len(rows) - MOST_ROWS),
        unfamiliar=[next(iter(row.values())) for row in rows if row.get("unfamiliar")],
        methods=_methods(run),
        settings={f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
        | record.features.identity.model_dump(exclude_none=True)
        | record.versions,
    )


def _embedded(figure: Figure) -> dict[str, str]:
    return {"title": figure.axes[0].get_title(), "source": data_uri(picture(figure), "image/png")}


def _flow(flow: Flow) -> dict[str, int]:
    lost = {"failed": flow.failed, "with no tissue": flow.no_tissue, "not extracted": flow.unfinished}
    counts = {name: len(slides) for name, slides in lost.items()} | {"unlabelled": len(flow.unlabelled)}
    counts |= {"excluded": len(flow.excluded)} if flow.excluded else {}
    return {"slides given": flow.given, **counts, "used": flow.used}


def _mistakes(run: ScoredRun) -> list[dict[str, str]]:
    """Return a caption for each, and a heatmap on the stored preview where there can be one. No slide is read."""
    cards, attender = [], Attender(run, "cpu")
    for _, part, row, caption in worst_mistakes(run.task, run.predictions):
        sample = part.samples[row]
        cards.append(card := {"id": sample.id, "caption": caption, "source": ""})
        try:
            stores = {slide: run.bags.store(slide).record for slide in sample.slides}
            if all(store.has_coords for store in stores.values()):
                slide = max(attender.attend(part, sample).slides, key=lambda slide: slide.weights.sum())
                if tiles := Scene(run.folder, slide.id, stores[slide.id]).tile_map(slide):
                    card["source"] = data_uri(picture(single_heatmap(tiles), "jpeg"), "image/jpeg")
        except (Damaged, UsageError) as error:
            card["caption"] = f"{caption}. No heatmap: {error}"
    return cards


def _methods(run: ScoredRun | ComparisonRun) -> str:
    """Each model of a comparison has settings of its own."""
    members = run.members() if isinstance(run, ComparisonRun) else {}

    def method(run: Run, name: str | None = None) -> Method:
        settings = run.record.settings
        network, train = NetworkSettings(**settings["network"]), TrainSettings(**settings["train"])
        return Method(network, train, name, settings.get("tune"), FINAL in settings)

    record, features, design = run.record, run.record.features, None
    if not isinstance(record, PredictionRecord):
        split, by_site = SplitSettings(**record.settings["split"]), bool(record.settings["labels"]["site_column"])
        seeds = max(map(len, members.values()), default=1)
        design = CrossValidation(record.level, split, record.patients_known, by_site, seeds)
    evidence = EvidenceSettings(**record.settings["evidence"])
    statistics = statistics_text(run.task, evidence, record.covariates, record.corrected, bool(members))
    return methods_paragraph(
        run.task,
        features_text(features.width, features.identity.model_dump(), features.settings),
        [method(runs[0], name) for name, runs in members.items()] or [method(run)],
        design,
        statistics if isinstance(run, ComparisonRun) or run.scored() else [],
        version=record.versions["wsi-pipeline"],
    )
