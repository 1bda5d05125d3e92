"""Trained folds to a finished run: the saved model, the held-out predictions and their confidence."""

import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.numpy

from wsi_pipeline.files import Record, read_record, write_atomic, write_record
from wsi_pipeline.job_record import versions
from wsi_pipeline.stages.aggregate.metrics import Scored
from wsi_pipeline.stages.aggregate.scoring import scored
from wsi_pipeline.stages.explain.calibration import Calibration
from wsi_pipeline.stages.explain.familiarity import Reference
from wsi_pipeline.stages.explain.survival import RiskModel, by_patient
from wsi_pipeline.training.experiment import Experiment
from wsi_pipeline.training.feature_sets import FeatureSet
from wsi_pipeline.training.fold_files import result_file, signatures_file
from wsi_pipeline.training.runs import Run
from wsi_pipeline.training.saved_model import REFERENCE_FILE, file_hash

REPORTED = {"labels", "split", "network", "train", "evidence"}


def assemble(run: Run, experiment: Experiment, features: FeatureSet, source: Path) -> None:
    """Fill a run that is being published, from the checkpoint folder or an earlier run of the same folds."""
    for name in ("model", "folds"):
        shutil.copytree(source / name, run.path / name, ignore=shutil.ignore_patterns("*.partial"))
    cohort, settings = experiment.cohort, experiment.settings
    results = [read_record(result_file(run.path, fold)) or {} for fold in range(len(experiment.splits))]
    parts = [
        {
            "name": split.name,
            "fold": fold,
            "samples": [asdict(cohort.samples[index]) for index in split.test],
            "output": result["outputs"]["test"],
            "scored_rows": list(range(len(split.test))),
            "confidence": _fold_confidence(experiment, fold, result),
            "sizes": {part: len(getattr(split, part)) for part in ("train", "validation", "test")},
            **{name: result[name] for name in ("history", "best_epoch", "device", "backend")},
        }
        for fold, (split, result) in enumerate(zip(experiment.splits, results, strict=True))
    ]
    shared = {
        "task": cohort.task,
        "level": cohort.level,
        "classes": list(cohort.classes),
        "features": experiment.features,
        "settings": settings.model_dump(mode="json", include=REPORTED) | {"network": settings.network.content()},
        "versions": versions(),
    }
    run.record.update(
        shared, labelled=True, patients_known=cohort.patients_known, stamps=experiment.stamps, parts=parts
    )

    reference = Reference.fit(np.load(signatures_file(run.path)), np.array([each.patient for each in cohort.samples]))
    write_atomic(run.path / "model" / REFERENCE_FILE, safetensors.numpy.save(asdict(reference)))
    model = shared | {
        "folds": [
            {"name": part["name"], "model": result["model"], "confidence": part["confidence"]}
            for part, result in zip(parts, results, strict=True)
        ],
        "trained_on": sorted(features.stores[slide]["fingerprint"] for slide in experiment.stamps),
        "files": {path.name: file_hash(path) for path in sorted((run.path / "model").glob("*.safetensors"))},
    }
    if cohort.task == "classification":
        # New slides are calibrated on all of the held-out predictions, at the coverage asked for then.
        folds = run.scored()
        rows = {
            name: np.concatenate([getattr(fold, name) for fold in folds]) for name in ("output", "truth", "patients")
        }
        rows["patients"] = np.unique(rows["patients"], return_inverse=True)[1]
        model["held_out"] = {name: values.tolist() for name, values in rows.items()}
    write_record(run.path / "model" / "model.json", model)


def _fold_confidence(experiment: Experiment, fold: int, result: Record) -> list[Record]:
    """Fit a fold's calibration or risk curves without its reported patients."""
    cohort = experiment.cohort

    def rows(part: str) -> Scored:
        samples = [cohort.samples[index] for index in getattr(experiment.splits[fold], part)]
        output = np.array(result["outputs"][part]).reshape(len(samples), *[len(cohort.classes)] * bool(cohort.classes))
        return scored(cohort.task, cohort.classes, samples, output)

    validation = rows("validation")
    if cohort.task == "classification":
        coverage = experiment.settings.evidence.coverage
        return [asdict(Calibration.fit(validation.output, validation.truth, validation.patients, coverage))]
    if cohort.task == "survival":
        return [
            asdict(RiskModel.fit(by_patient(rows("train")), by_patient(validation) if len(validation.truth) else None))
        ]
    return []
