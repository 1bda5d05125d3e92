"""A run's tables: predictions.csv, metrics.json and, for survival, survival_curves.csv."""

from typing import Any

import numpy as np

from wsi_pipeline.files import Record, write_atomic, write_record
from wsi_pipeline.stages.aggregate.metrics import HEADLINE, summarise
from wsi_pipeline.stages.explain.calibration import Calibration, calibration_error
from wsi_pipeline.stages.explain.survival import RiskModel, curve_times
from wsi_pipeline.stages.tables import write_csv
from wsi_pipeline.training.runs import Part, Run

Row = dict[str, Any]


def write_results(run: Run) -> None:
    write_atomic(run.path / "predictions.csv", write_csv(prediction_rows(run)))
    write_record(run.path / "metrics.json", _metrics(run))
    if run.task == "survival":
        write_atomic(run.path / "survival_curves.csv", write_csv(_curve_rows(run)))


def prediction_rows(run: Run) -> list[Row]:
    """Return a row for each prediction, in order of id and then of fold."""
    rows = []
    for part, stored in zip(run.parts, run.record["parts"], strict=True):
        outputs, extras = _outputs(run, part), stored.get("columns", {})
        for index, sample in enumerate(part.samples):
            truth: Row = {"time": sample.time, "event": None if sample.event is None else int(sample.event)}
            if run.task != "survival":
                truth = {"label": sample.label if run.task == "classification" else sample.value}
            row = _names(run, part, index) | (truth if run.record["labelled"] else {}) | outputs[index]
            row |= {"site": sample.site} if sample.site else {}
            rows.append((sample.id, row | {name: values[index] for name, values in extras.items()}))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0])]


def calibration_of(run: Run, part: Part) -> Calibration:
    return Calibration(**_confidence(run, part)[0])


def risk_models(run: Run, part: Part) -> list[RiskModel]:
    return [RiskModel(**fields) for fields in _confidence(run, part)]


def high_risk(run: Run, part: Part, risks: np.ndarray) -> np.ndarray:
    return risks > np.mean([model.cut for model in risk_models(run, part)])


def headline(run: Run) -> str:
    """Return the run's scores as lines for the terminal."""
    lines = []
    for name, metric in run.metrics()["metrics"].items():
        interval = " (95% CI {:.3f} to {:.3f})".format(*metric["ci95"]) if metric["ci95"] else ""
        lines.append(f"  {name:<18} " + ("undefined" if metric["mean"] is None else f"{metric['mean']:.3f}{interval}"))
    return "\n".join(lines)


def _confidence(run: Run, part: Part) -> list[Record]:
    return run.record["parts"][part.fold or 0]["confidence"]


def _names(run: Run, part: Part, index: int) -> Row:
    sample = part.samples[index]
    slide = {"slide_id": sample.id} if run.record["level"] == "slide" else {}
    known = run.record["patients_known"] or not slide
    return slide | ({"case_id": sample.patient} if known else {}) | {"fold": None if part.fold is None else part.name}


def _outputs(run: Run, part: Part) -> list[Row]:
    if run.task == "regression":
        return [{"prediction": value} for value in part.output.tolist()]
    if run.task == "survival":
        groups = np.where(high_risk(run, part, part.output), "high", "low").tolist()
        return [{"risk": risk, "risk_group": group} for risk, group in zip(part.output.tolist(), groups, strict=True)]
    calibration, classes = calibration_of(run, part), run.classes
    return [
        {"prediction": classes[int(raw.argmax())]}
        | {f"p_{name}": value for name, value in zip(classes, raw.tolist(), strict=True)}
        | {f"calibrated_{name}": value for name, value in zip(classes, calibrated.round(8).tolist(), strict=True)}
        | {"prediction_set": "|".join(name for name, member in zip(classes, members, strict=True) if member)}
        for raw, calibrated, members in zip(
            part.output, calibration.probabilities(part.output), calibration.sets(part.output), strict=True
        )
    ]


def _curve_rows(run: Run) -> list[Row]:
    times = curve_times([model for part in run.parts for model in risk_models(run, part)])
    rows = []
    for part in run.parts:
        risks = np.array(run.record["parts"][0]["fold_outputs"]) if part.fold is None else [part.output]
        pairs = zip(risk_models(run, part), risks, strict=True)
        for index, curve in enumerate(np.mean([model.curves(risk, times) for model, risk in pairs], axis=0)):
            points = zip(times.round(6).tolist(), curve.round(6).tolist(), strict=True)
            rows += [_names(run, part, index) | {"time": time, "survival": value} for time, value in points]
    return rows


def _metrics(run: Run) -> Record:
    parts = [part for part in run.parts if part.scored_rows]
    if not parts:
        return {"task": run.task, "metrics": {}}
    record = {"task": run.task, "folds": [part.name for part in parts], "metrics": summarise(run.task, run.scored())}
    if run.task == "classification":
        record["confidence"] = _confidence_scores(run, parts)
    if sites := sorted({part.samples[row].site or "" for part in parts for row in part.scored_rows} - {""}):
        record["sites"] = {site: _site_scores(run, parts, site) for site in sites}
    return record


def _confidence_scores(run: Run, parts: list[Part]) -> Record:
    folds = [(calibration_of(run, part), part.scored(run.task, run.classes)) for part in parts]
    truth, raw = np.concatenate([fold.truth for _, fold in folds]), np.concatenate([fold.output for _, fold in folds])
    sets = np.concatenate([calibration.sets(fold.output) for calibration, fold in folds])
    calibrated = np.concatenate([calibration.probabilities(fold.output) for calibration, fold in folds])
    owner = np.unique(np.concatenate([fold.patients for _, fold in folds]), return_inverse=True)[1]
    return {
        "calibration_error": {"raw": calibration_error(raw, truth), "calibrated": calibration_error(calibrated, truth)},
        "coverage_asked": run.record["settings"]["evidence"]["coverage"],
        "coverage": float(np.mean(np.bincount(owner, sets[np.arange(len(truth)), truth]) / np.bincount(owner))),
        "mean_set_size": float(sets.sum(1).mean()),
    }


def _site_scores(run: Run, parts: list[Part], site: str) -> Record:
    folds = []
    for part in parts:
        if rows := [row for row in part.scored_rows if part.samples[row].site == site]:
            folds.append(Part(part.name, part.fold, part.samples, part.output, rows).scored(run.task, run.classes))
    scores = summarise(run.task, folds, draws=200)
    wanted = [name for name in (HEADLINE[run.task], "accuracy", "mae") if name in scores]
    return {
        "patients": len({patient for fold in folds for patient in fold.patients}),
        **{name: scores[name] for name in wanted},
    }
