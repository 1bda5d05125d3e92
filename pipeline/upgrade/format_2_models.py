"""From format 2 to format 3: folds, runs and models.

A model of format 2 kept its held-out patients' rows, and was calibrated on them each time that it was used. Here
they become the parameters and bounds that give the same predictions. Its record of patients becomes its `origin`.
"""

import json
import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.evaluate.confidence.recognition import Members
from wsi_pipeline.stages.evaluate.scores.intervals import adjusted
from wsi_pipeline.upgrade.format_1 import read_as_format_2
from wsi_pipeline.upgrade.format_2_features import plain_fingerprint, upgrade_features
from wsi_pipeline.upgrade.old_records import Json, Migration

LEVELS = [level / 100 for level in range(1, 100)]
FARTHEST_DEVIATIONS = 6


def upgrade_reference(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays of cohort.safetensors. Format 2 took distances from the training bags themselves."""
    if "signatures" not in arrays:
        return arrays
    no_components = np.zeros((0, len(arrays["scale"])), np.float32)
    return {"centres": arrays["signatures"], "scale": arrays["scale"], "components": no_components}


def _fold(data: Json, path: Path) -> Json:
    """In format 1, only the folder that a fold lay in said which training it belonged to."""
    if data.get("model_key"):
        return data
    folder = path.parents[1]
    model_key = folder.name  # of a folder of checkpoints
    with suppress(FileNotFoundError, ValueError, KeyError):
        model_key = json.loads((folder / "run.json").read_bytes())["model_key"]
    return data | {"model_key": model_key}


def _run(data: Json, path: Path) -> Json:
    horizons = data["settings"].get("evidence", {}).get("horizons", [])
    parts = [part | {"confidence": _curves(part["confidence"], horizons)} for part in data.get("parts", [])]
    table = data.get("table", [])
    if data["kind"] == "compare":
        table = _with_adjusted_p(table)
    return data | {
        "parts": parts,
        "table": table,
        "features": upgrade_features(data["features"]),
        "settings": _settings(data["settings"]),
    }


def _settings(settings: Json) -> Json:
    """These formats trained on whole bags, with no floor. `await_fit` only said when their training stopped."""
    if "train" not in settings:
        return settings
    train = {name: value for name, value in settings["train"].items() if name != "await_fit"}
    return settings | {"train": train | {"epoch_tiles": 0, "floor_share": 0.0}}


def _with_adjusted_p(table: list[Json]) -> list[Json]:
    """Format 1 did not correct a comparison for the number of models."""
    rows = [dict(row) for row in table]
    for metric in {row["metric"] for row in rows if "p_adjusted" not in row}:
        of_metric = [row for row in rows if row["metric"] == metric]
        for row, p in zip(of_metric, adjusted([row["p"] for row in of_metric], "holm"), strict=True):
            row["p_adjusted"] = p
    return rows


def _model(data: Json, path: Path) -> Json:
    evidence = data["settings"]["evidence"]
    if data.get("held_out"):
        calibration = [_class_calibration(data["held_out"], evidence)]
    else:
        of_folds = [fitted for fold in data["folds"] for fitted in fold["confidence"]]
        calibration = _curves(of_folds, evidence.get("horizons", []))
    weights = data["features"]["settings"].get("extract", {}).get("weights", [])
    origin = {
        "members": data.get("members") or _members_from_run(data, path),
        "fingerprints": [plain_fingerprint(slide) for slide in data["trained_on"]],
        # Format 1 kept only one bag of each patient.
        "mean_features": "slides.safetensors" if "slides.safetensors" in data["files"] else "cohort.safetensors",
        "weights": weights,
    }
    return data | {
        "calibrations": {"output": calibration},
        "covariates": _with_limits(data.get("covariates", []), data["folds"][0].get("combiner")),
        "features": upgrade_features(data["features"]),
        "settings": _settings(data["settings"]),
        "own_weights": bool(weights),
        "origin": origin,
    }


def _members_from_run(model: Json, path: Path) -> Json | None:
    """In format 1, only the run that a model was trained in has its ids. Supplied folds may never test some."""
    run = read_as_format_2("run", path.parents[1] / "run.json")
    if not run or run["kind"] != "train":
        return None
    if any(run["files"].get(f"model/{name}") != facts for name, facts in model["files"].items()):
        return None
    samples = [
        Sample(sample["id"], tuple(sample["slides"]), sample["patient"])
        for part in run["parts"]
        for sample in part["samples"]
    ]
    if {slide for sample in samples for slide in sample.slides} != set(run["stamps"]):
        return None
    return asdict(Members.of(samples, run["patients_known"]))


def _with_limits(covariates: list[Json], combiner: Json | None) -> list[Json]:
    """A number's plausible range was not recorded, but its mean and deviation were."""
    limits = {}
    for term in combiner["terms"] if combiner else []:
        if term["is_number"] and covariates[term["covariate"]]["kind"] == "number":
            reach = FARTHEST_DEVIATIONS * term["scale"]
            limits[term["covariate"]] = [term["centre"] - reach, term["centre"] + reach]
    return [covariate | {"limits": limits.get(place)} for place, covariate in enumerate(covariates)]


def _curves(confidence: list[Json], horizons: list[float]) -> list[Json]:
    """A baseline hazard rose in steps, and now has straight lines between its points. So a step takes two points."""
    upgraded = []
    for fitted in confidence:
        if "hazard" in fitted:
            times = [time for step in fitted["times"] for time in (math.nextafter(step, -math.inf), step)]
            hazard = [0.0, *np.repeat(fitted["hazard"], 2).tolist()[:-1]]
            fitted = fitted | {"times": times, "hazard": hazard, "follow_up": max([times[-1], *horizons])}
        upgraded.append(fitted)
    return upgraded


def _class_calibration(held_out: Json, evidence: Json) -> Json:
    from scipy.special import softmax

    output = np.array(held_out["output"])
    truth = np.array(held_out["truth"])
    logs = np.log(output.clip(min=1e-30))
    sharpness, bias = _scaling(logs, truth)
    first = np.unique(held_out["patients"], return_index=True)[1]
    given_to_truth = softmax(sharpness * logs + bias, axis=1)[first, truth[first]]
    present = []
    absent = []
    for index, scores in enumerate(_log_odds(output).T):
        present.append(_bounds(scores[truth == index], evidence.get("sensitivity"), promised=True))
        absent.append(_bounds(-scores[truth != index], evidence.get("specificity"), promised=True))
    return {
        "scaling": {"sharpness": sharpness, "bias": bias.tolist()},
        "truth": _bounds(_log_odds(given_to_truth), evidence["coverage"], promised=False),
        "present": present,
        "absent": absent,
    }


def _scaling(logs: np.ndarray, truth: np.ndarray) -> tuple[float, np.ndarray]:
    """Fit the sharpness and the bias as format 2 did."""
    from scipy.optimize import minimize
    from scipy.special import softmax

    def cost(parameters: np.ndarray) -> float:
        calibrated = softmax(np.exp(parameters[0]) * logs + parameters[1:], axis=1)
        return float(-np.log(calibrated[np.arange(len(truth)), truth].clip(min=1e-30)).sum() + (parameters**2).sum())

    count = logs.shape[1] + 1
    best = minimize(cost, np.zeros(count), method="L-BFGS-B", bounds=[(-5, 5)] * count).x
    return float(np.exp(best[0])), best[1:]


def _bounds(scores: np.ndarray, asked: float | None, promised: bool) -> Json:
    """Return exact lower bounds. An operating point that the model was `promised` with keeps its threshold."""
    descending = np.sort(scores)[::-1]
    levels = sorted({*LEVELS, asked or LEVELS[0]})
    values: list[Any] = []
    for level in levels:
        rank = max(math.ceil((len(scores) + 1) * level - 1e-9), 1)
        if promised and level == asked:
            rank = min(rank, len(scores))
        values.append(float(descending[rank - 1]) - 1e-9 if 0 < rank <= len(scores) else None)
    return {"levels": levels, "values": values}


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    from scipy.special import logit

    return logit(probabilities.clip(1e-300, 1 - 1e-16))


RECORDS: dict[str, Migration] = {"fold": _fold, "run": _run, "model": _model}
