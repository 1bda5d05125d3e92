"""report.html: one file that shows a run's cohort, scores, evidence and settings, offline."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from wsi_pipeline.config import flatten
from wsi_pipeline.files import Record, disk_errors, write_atomic
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.reporting import charts
from wsi_pipeline.reporting.methods import methods_paragraph
from wsi_pipeline.reporting.mistakes import mistake_heatmaps
from wsi_pipeline.reporting.pages import data_uri, render
from wsi_pipeline.settings import Settings
from wsi_pipeline.stages.aggregate.metrics import HEADLINE
from wsi_pipeline.stages.explain.survival import by_patient
from wsi_pipeline.training.comparison import comparison_cells
from wsi_pipeline.training.results import calibration_of, high_risk, prediction_rows
from wsi_pipeline.training.runs import Run, member_runs, open_run

MOST_ROWS = 20_000


def rewrite_report(settings: Settings) -> Path:
    folder = OutputFolder(settings.out)
    folder.require()
    folder.prepare()
    with disk_errors(folder.root), folder.lock("runs"):
        return write_report(folder, open_run(folder, settings.name))


def write_report(folder: OutputFolder, run: Run) -> Path:
    record, comparing = run.record, run.record["kind"] == "compare"
    rows = [] if comparing else prediction_rows(run)
    table = record["table"] if comparing else record.get("comparison", [])
    members = member_runs(folder, run) if comparing else {}
    figures = _comparison_charts(run, members) if comparing else _result_charts(run)
    explained = {name: run.path / f"{name}.png" for name in ("retention", "annotations")}
    page = render(
        "report.html",
        title=run.name,
        run=record,
        headline=HEADLINE[run.task],
        flow=_flow(record["flow"]),
        metrics=run.metrics(),
        comparison=[comparison_cells(row) for row in table if row["metric"] == HEADLINE[run.task]],
        charts=[_embedded(figure) for figure in figures],
        learning=[_embedded(figure) for figure in _learning_charts(run)],
        explained={name: data_uri(path.read_bytes(), "image/png") for name, path in explained.items() if path.exists()},
        mistakes=[] if comparing else mistake_heatmaps(folder, run),
        rows=rows[:MOST_ROWS],
        columns_of_rows=list(dict.fromkeys(name for row in rows for name in row)),
        rows_left_out=max(0, len(rows) - MOST_ROWS),
        unfamiliar=[next(iter(row.values())) for row in rows if row.get("unfamiliar")],
        methods=methods_paragraph(run, members),
        settings=flatten(record["features"]["settings"] | record["settings"], "the run"),
    )
    write_atomic(path := run.path / "report.html", page)
    return path


def _embedded(figure: Figure) -> Record:
    return {"title": figure.axes[0].get_title(), "source": data_uri(charts.picture(figure), "image/png")}


def _flow(flow: Record) -> dict[str, int]:
    lost = {
        "failed": "failed",
        "with no tissue": "no_tissue",
        "not extracted": "unfinished",
        "unlabelled": "unlabelled",
    }
    counts = {name: len(flow[field]) for name, field in lost.items()}
    return {"slides given": flow["given"], **counts, "used": flow["used"]}


def _result_charts(run: Run) -> Iterator[Figure]:
    parts, folds = [part for part in run.parts if part.scored_rows], run.scored()
    if folds and run.task == "survival":
        patients = [by_patient(fold) for fold in folds]
        high = [high_risk(run, part, each.output) for part, each in zip(parts, patients, strict=True)]
        # Where test sets overlap, a patient is counted once: a test on repeated patients would flatter.
        once = np.unique(np.concatenate([each.patients for each in patients]), return_index=True)[1]
        columns = ([each.truth for each in patients], [np.asarray(each.events) for each in patients], high)
        yield charts.kaplan_meier_chart(*(np.concatenate(column)[once] for column in columns))
    elif folds:
        truth, output = np.concatenate([fold.truth for fold in folds]), np.concatenate([fold.output for fold in folds])
        if run.task == "regression":
            yield charts.regression_chart(truth, output)
        else:
            shown = list(enumerate(run.classes))[len(run.classes) == 2 : charts.MOST_CLASSES]
            yield charts.roc_chart({name: (folds, [index]) for index, name in shown})
            yield charts.precision_recall_chart(truth, output, run.classes)
            yield charts.confusion_chart(truth, output, run.classes)
            calibrated = [
                calibration_of(run, part).probabilities(fold.output) for part, fold in zip(parts, folds, strict=True)
            ]
            yield charts.calibration_chart(truth, {"raw": output, "calibrated": np.concatenate(calibrated)})
    if run.record["kind"] == "predict":
        output, distances = run.parts[0].output, np.array(run.record["parts"][0]["columns"]["distance"])
        label = {"classification": "Probability of the top class", "survival": "Risk", "regression": "Value"}[run.task]
        yield charts.histogram_chart(output.max(1) if output.ndim > 1 else output, "Predictions", label)
        yield charts.histogram_chart(distances, "Distance from the training cohort", "Beyond 1 is unfamiliar", limit=1)


def _comparison_charts(run: Run, members: dict[str, list[Run]]) -> Iterator[Figure]:
    if run.task == "classification":
        classes = range(len(run.classes))[len(run.classes) == 2 :]
        yield charts.roc_chart(
            {model: ([fold for each in runs for fold in each.scored()], classes) for model, runs in members.items()}
        )


def _learning_charts(run: Run) -> Iterator[Figure]:
    if run.record["kind"] == "train":
        titles = {
            "train_loss": "Training loss",
            "validation_loss": "Validation loss",
            "validation_metric": f"Validation {HEADLINE[run.task]}",
        }
        for field, title in titles.items():
            yield charts.learning_chart(run.record["parts"], field, f"{title}, by fold")
