"""report.html: one file that shows a run's cohort, scores, evidence and settings, offline."""

from pathlib import Path

from matplotlib.figure import Figure

from wsi_pipeline.config import flatten
from wsi_pipeline.files import Record, disk_errors, write_atomic
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.reporting.mistakes import mistake_heatmaps
from wsi_pipeline.reporting.pages import data_uri, render
from wsi_pipeline.settings import Settings
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.aggregate.stopping import Epoch
from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.evaluate.charts import learning_charts, result_charts
from wsi_pipeline.stages.evaluate.comparison import comparison_cells
from wsi_pipeline.stages.evaluate.drawing import picture
from wsi_pipeline.stages.evaluate.results import prediction_rows
from wsi_pipeline.stages.explain.methods import CrossValidation, Method, features_text, methods_paragraph
from wsi_pipeline.training.runs import Run, folds_by_model, member_runs, open_run

MOST_ROWS = 20_000


def rewrite_report(settings: Settings) -> Path:
    folder = OutputFolder(settings.out)
    folder.require()
    folder.prepare()
    with disk_errors(folder.root), folder.lock("runs"):
        return write_report(folder, open_run(folder, settings.name))


def write_report(folder: OutputFolder, run: Run) -> Path:
    task, metrics = run.task, run.metrics()
    record, comparing = run.record, run.record["kind"] == "compare"
    rows = [] if comparing else prediction_rows(task, run.predictions)
    table = record["table"] if comparing else record.get("comparison", [])
    members = member_runs(folder, run) if comparing else {}
    if comparing:
        figures = task.comparison_charts(folds_by_model(members), run.classes)
    else:
        figures = result_charts(task, run.predictions)
    explained = {name: run.path / f"{name}.png" for name in ("retention", "annotations")}
    page = render(
        "report.html",
        title=run.name,
        run=record,
        headline=task.headline,
        flow=_flow(record["flow"]),
        metrics=metrics,
        confidence=task.confidence_text(metrics["confidence"], run.classes) if "confidence" in metrics else "",
        is_wrong=task.is_wrong,
        comparison=[comparison_cells(row) for row in table if row["metric"] == task.headline],
        charts=[_embedded(figure) for figure in figures],
        learning=[_embedded(figure) for figure in _learning_charts(run)],
        explained={name: data_uri(path.read_bytes(), "image/png") for name, path in explained.items() if path.exists()},
        mistakes=[] if comparing else mistake_heatmaps(folder, run),
        rows=rows[:MOST_ROWS],
        columns_of_rows=list(dict.fromkeys(name for row in rows for name in row)),
        rows_left_out=max(0, len(rows) - MOST_ROWS),
        unfamiliar=[next(iter(row.values())) for row in rows if row.get("unfamiliar")],
        methods=_methods(run, members),
        settings=flatten(record["features"]["settings"] | record["settings"], "the run"),
    )
    write_atomic(path := run.path / "report.html", page)
    return path


def _embedded(figure: Figure) -> Record:
    return {"title": figure.axes[0].get_title(), "source": data_uri(picture(figure), "image/png")}


def _flow(flow: Record) -> dict[str, int]:
    lost = {
        "failed": "failed",
        "with no tissue": "no_tissue",
        "not extracted": "unfinished",
        "unlabelled": "unlabelled",
    }
    counts = {name: len(flow[field]) for name, field in lost.items()}
    return {"slides given": flow["given"], **counts, "used": flow["used"]}


def _learning_charts(run: Run) -> list[Figure]:
    if run.record["kind"] != "train":
        return []
    parts = run.record["parts"]
    histories = [[Epoch(**epoch) for epoch in part["history"]] for part in parts]
    return learning_charts(run.task.headline, histories, [part["best_epoch"] for part in parts])


def _methods(run: Run, members: dict[str, list[Run]]) -> str:
    """`members` are a comparison's runs by model: each model has settings of its own."""

    def method(run: Run, name: str | None = None) -> Method:
        settings = run.record["settings"]
        return Method(NetworkSettings(**settings["network"]), TrainSettings(**settings["train"]), name)

    record, features, design = run.record, run.record["features"], None
    if record["kind"] != "predict":
        split, by_site = SplitSettings(**record["settings"]["split"]), bool(record["settings"]["labels"]["site_column"])
        seeds = max(map(len, members.values()), default=1)
        design = CrossValidation(record["level"], split, record["patients_known"], by_site, seeds)
    return methods_paragraph(
        run.task,
        features_text(features["width"], features["identity"], features["settings"]),
        [method(runs[0], name) for name, runs in members.items()] or [method(run)],
        design,
        scored=bool(members or run.scored()),
        version=record["versions"]["wsi-pipeline"],
    )
