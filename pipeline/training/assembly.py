"""Trained folds to a finished run: the saved model, the held-out predictions and their confidence."""

import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.numpy

from wsi_pipeline.files import read_record, write_atomic, write_record
from wsi_pipeline.job_record import versions
from wsi_pipeline.stages.evaluate.familiarity import Reference
from wsi_pipeline.stages.evaluate.parts import held_out_part
from wsi_pipeline.training.experiment import Experiment
from wsi_pipeline.training.feature_sets import FeatureSet
from wsi_pipeline.training.fold_files import result_file, signatures_file
from wsi_pipeline.training.runs import Run, part_record
from wsi_pipeline.training.saved_model import REFERENCE_FILE, file_hash

REPORTED = {"labels", "split", "network", "train", "evidence"}


def assemble(run: Run, experiment: Experiment, features: FeatureSet, source: Path) -> None:
    """Fill a run that is being published, from the checkpoint folder or an earlier run of the same folds."""
    for name in ("model", "folds"):
        shutil.copytree(source / name, run.path / name, ignore=shutil.ignore_patterns("*.partial"))
    task, cohort, settings = experiment.task, experiment.cohort, experiment.settings
    results = [read_record(result_file(run.path, fold)) or {} for fold in range(len(experiment.splits))]
    parts = [
        part_record(held_out_part(task, cohort, split, fold, result["outputs"], settings.evidence.coverage))
        | {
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
    if held_out := task.kept_for_new_slides(run.scored()):
        model["held_out"] = held_out
    write_record(run.path / "model" / "model.json", model)
