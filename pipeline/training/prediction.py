"""A saved model's predictions for new bags."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from wsi_pipeline.console import ProgressDisplay, say, warn
from wsi_pipeline.engines.engine import Engines
from wsi_pipeline.engines.worker import Crash, Worker
from wsi_pipeline.files import Record, digest
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.job_record import versions
from wsi_pipeline.settings import Settings
from wsi_pipeline.slidework.state import SlideState
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.errors import PipelineError, listing
from wsi_pipeline.stages.evaluate.familiarity import signature
from wsi_pipeline.stages.evaluate.parts import ensemble_part
from wsi_pipeline.training.bag_source import open_bags
from wsi_pipeline.training.experiment import cohort_warnings
from wsi_pipeline.training.feature_sets import FeatureSet
from wsi_pipeline.training.flow import cohort_flow
from wsi_pipeline.training.runs import Run, cached_run, part_record, publishing
from wsi_pipeline.training.saved_model import SavedModel
from wsi_pipeline.training.threads import use_threads
from wsi_pipeline.training.trainer import finish_run, update_account


@dataclass(frozen=True)
class PredictionTask:
    folder: OutputFolder
    model: SavedModel
    feature_set: str
    stamps: dict[str, str]
    samples: tuple[Sample, ...]

    def __call__(self, worker: Worker) -> tuple[np.ndarray, np.ndarray]:
        """Return outputs [folds, samples, ...] and each sample's distance from the training cohort."""
        models = worker.keep(self.model.key, lambda: self.model.load_ensemble(worker.device))
        bags, total = open_bags(self.folder, self.feature_set, self.stamps, self.samples, 0), len(self.samples)
        outputs, signatures = [], []
        for done, bag in enumerate(bags.stream(range(total)), 1):
            use_threads(len(bag.features), worker.cores)
            outputs.append([model.predict([bag])[0] for model in models])
            signatures.append(signature(bag.features))
            worker.progress("predict", done, total, f"{done}/{total} bags")
        return np.array(outputs).swapaxes(0, 1), self.model.reference().distances(np.stack(signatures))


def predict_set(
    folder: OutputFolder,
    model: SavedModel,
    features: FeatureSet,
    settings: Settings,
    states: Sequence[SlideState],
    engines: Engines,
) -> Run:
    described, trained = features.describe(), model.record["features"]
    model.check_features(described["identity"], features.name)
    cohort = model.cohort(settings.labels, list(features.stores))
    known = set(model.record["trained_on"])
    seen = [any(features.stores[slide]["fingerprint"] in known for slide in each.slides) for each in cohort.samples]
    warnings = cohort_warnings(replace(cohort, without_label=()))
    if any(seen):
        names = [sample.id for sample, was_seen in zip(cohort.samples, seen, strict=True) if was_seen]
        warnings.append(
            f"{len(names)} were in the model's training cohort, and count towards no score: {listing(names)}"
        )
    if _tissue_rules(described) != _tissue_rules(trained):
        warnings.append("These tiles were chosen with other segmentation settings than the training slides'.")
    stamps, name = features.stamps(list(features.stores)), settings.name or "predict"
    key = digest(
        model.key, features.name, stamps, [asdict(each) for each in cohort.samples], settings.evidence.content()
    )
    account = {"flow": cohort_flow(features.stores, states, cohort), "warnings": warnings}
    for warning in warnings:
        warn(warning)

    with folder.lock("runs"):
        if run := cached_run(folder, name, key):
            update_account(folder, run, account)
    say(f"Predictions: {len(cohort.samples)} {'cached' if run else 'to compute'}.")
    if not run:
        with ProgressDisplay("Predictions", 1) as display:
            task = PredictionTask(folder, model, features.name, stamps, cohort.samples)
            ((_, result),) = engines.started().map([task], display.event)
        if isinstance(result, Crash):
            raise PipelineError(f"The worker that was predicting {result.cause}. Run the command again.")
        record = {name: model.record[name] for name in ("task", "classes")} | account
        record |= {"kind": "predict", "key": key, "level": cohort.level, "features": described, "stamps": stamps}
        record |= {
            "settings": model.record["settings"] | {"evidence": settings.evidence.content()},
            "versions": versions(),
        }
        record |= {
            "labelled": any(map(model.task.is_labelled, cohort.samples)),
            "patients_known": cohort.patients_known,
        }
        outputs, distances = result
        by_fold = [fold["confidence"] for fold in model.record["folds"]]
        confidence = model.task.ensemble_confidence(by_fold, model.record.get("held_out"), settings.evidence.coverage)
        record["parts"] = [part_record(ensemble_part(model.task, cohort.samples, outputs, confidence, distances, seen))]
        with folder.lock("runs"), publishing(folder, name, record) as staged:
            shutil.copytree(model.path, staged.path / "model")  # `explain` needs the very model.
            finish_run(folder, staged)
        run = Run(folder.run(name), record)
    flags = run.record["parts"][0]["columns"]["unfamiliar"]
    if strange := [sample.id for sample, flag in zip(cohort.samples, flags, strict=True) if flag]:
        warn(
            f"{len(strange)} unfamiliar: unlike the training cohort, so do not trust the prediction: {listing(strange)}"
        )
    return run


def _tissue_rules(features: Record) -> list[object]:
    segment = features["settings"].get("segment", {})
    rules = {name: bool(value) if name in ("include", "exclude") else value for name, value in segment.items()}
    return [rules, features["settings"].get("tile")]
