"""report.html: one file that shows a run's cohort, scores, evidence and settings, offline."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from wsi_pipeline.inputs.attending import Attender
from wsi_pipeline.inputs.runs import EMBEDDINGS, Members, Run, folds_by_model
from wsi_pipeline.inputs.scenes import Scene
from wsi_pipeline.records.models import SIGNATURES
from wsi_pipeline.records.runs import Account, Flow
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.errors import UsageError
from wsi_pipeline.stages.evaluate.charts import learning_charts, result_charts
from wsi_pipeline.stages.evaluate.comparison import comparison_cells
from wsi_pipeline.stages.evaluate.drawing import picture
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.results import prediction_rows
from wsi_pipeline.stages.explain.cohort_map import cohort_maps
from wsi_pipeline.stages.explain.heatmap import single_heatmap
from wsi_pipeline.stages.explain.methods import CrossValidation, Method, features_text, methods_paragraph
from wsi_pipeline.stages.explain.verdicts import worst_mistakes
from wsi_pipeline.stages.tasks.catalogue import TASKS
from wsi_pipeline.steps.pages.rendering import data_uri, render

MOST_ROWS = 20_000


def report_page(run: Run, account: Account, comparison: list[Row], explained: Mapping[str, bytes]) -> str:
    if run.record.kind == "embed":
        return _embeddings_page(run, account)
    task, record, metrics, members = run.task, run.record, run.scores().model_dump(), run.members()
    rows = prediction_rows(task, run.predictions)
    figures = (
        task.comparison_charts(folds_by_model(members), record.classes)
        if members
        else result_charts(task, run.predictions)
    )
    sections = record.features.settings | record.settings
    trained = [part for part in record.parts if part.history]
    learning = (
        learning_charts(task.headline, [p.history for p in trained], [p.best_epoch or 0 for p in trained])
        if trained
        else []
    )
    return render(
        "report.html",
        title=run.name,
        run=record,
        account=account,
        headline=task.headline,
        flow=_flow(account.flow),
        metrics=metrics,
        confidence=task.confidence_text(metrics["confidence"], record.classes) if "confidence" in metrics else "",
        is_wrong=task.is_wrong,
        comparison=[comparison_cells(row) for row in comparison if row["metric"] == task.headline],
        charts=[_embedded(figure) for figure in figures],
        learning=[_embedded(figure) for figure in learning],
        explained={name: data_uri(chart, "image/png") for name, chart in explained.items()},
        maps=_mean_feature_maps(run),
        mistakes=_mistakes(run),
        rows=rows[:MOST_ROWS],
        columns_of_rows=list(dict.fromkeys(name for row in rows for name in row)),
        rows_left_out=max(0, len(rows) - MOST_ROWS),
        unfamiliar=[next(iter(row.values())) for row in rows if row.get("unfamiliar")],
        methods=_methods(run, members),
        settings={f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
        | record.features.identity.model_dump(exclude_none=True)
        | record.versions,
    )


def _embeddings_page(run: Run, account: Account) -> str:
    vectors, record = np.load(io.BytesIO(run.stored.read(EMBEDDINGS)))["embeddings"], run.record
    maps = map(_embedded, cohort_maps(vectors, record.samples, TASKS.get(record.task)))
    return render("embeddings.html", title=run.name, run=record, account=account, shape=vectors.shape, maps=list(maps))


def _mean_feature_maps(run: Run) -> list[dict[str, str]]:
    """Folds' own embeddings lie in different spaces, and have seen the labels. The features have not."""
    if SIGNATURES not in run.record.files:
        return []
    vectors = np.load(io.BytesIO(run.stored.read(SIGNATURES)))
    tested = {sample.id: sample for part in run.record.parts for sample in part.samples}
    samples = run.record.samples or [tested[name] for name in sorted(tested)]  # Format 1 lists only those it tested.
    return list(map(_embedded, cohort_maps(vectors, samples, run.task))) if len(samples) == len(vectors) else []


def _embedded(figure: Figure) -> dict[str, str]:
    return {"title": figure.axes[0].get_title(), "source": data_uri(picture(figure), "image/png")}


def _flow(flow: Flow) -> dict[str, int]:
    lost = {"failed": flow.failed, "with no tissue": flow.no_tissue, "not extracted": flow.unfinished}
    counts = {name: len(slides) for name, slides in lost.items()} | {"unlabelled": len(flow.unlabelled)}
    return {"slides given": flow.given, **counts, "used": flow.used}


def _mistakes(run: Run) -> list[dict[str, str]]:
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


def _methods(run: Run, members: Members) -> str:
    """`members` are a comparison's runs by model: each model has settings of its own."""

    def method(run: Run, name: str | None = None) -> Method:
        settings = run.record.settings
        return Method(NetworkSettings(**settings["network"]), TrainSettings(**settings["train"]), name)

    record, features, design = run.record, run.record.features, None
    if record.kind != "predict":
        split, by_site = SplitSettings(**record.settings["split"]), bool(record.settings["labels"]["site_column"])
        seeds = max(map(len, members.values()), default=1)
        design = CrossValidation(record.level, split, record.patients_known, by_site, seeds)
    return methods_paragraph(
        run.task,
        features_text(features.width, features.identity.model_dump(), features.settings),
        [method(runs[0], name) for name, runs in members.items()] or [method(run)],
        design,
        scored=bool(members or run.scored()),
        version=record.versions["wsi-pipeline"],
    )
