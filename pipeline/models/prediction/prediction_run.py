"""A saved model's predictions for new bags. Those of its training patients count towards no score."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.models.run_records import Account, PartRecord, PredictionRecord, RunRecord
from wsi_pipeline.models.run_step import RunStep, on_a_worker, write_tables
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.job_records import versions
from wsi_pipeline.runner.workers.choice import Engines
from wsi_pipeline.runner.workers.worker import Worker, use_threads
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.evaluate.confidence.familiarity import signature
from wsi_pipeline.stages.evaluate.confidence.recognition import seen_by_content, seen_samples
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings


class Inference(NamedTuple):
    outputs: np.ndarray  # [folds, samples, ...]
    distances: np.ndarray  # of each sample from the training cohort
    copies: set[str]  # slides that are training slides by their content


@dataclass(frozen=True)
class InferenceTask:
    model: SavedModel
    source: BagSource
    samples: tuple[Sample, ...]

    def __call__(self, worker: Worker) -> Inference:
        models = worker.keep(self.model.key, lambda: self.model.load_ensemble(worker.device))
        outputs, of_bags, of_slides, total = [], [], dict[str, np.ndarray](), len(self.samples)
        for done, bag in enumerate(self.source.bags(self.samples, 0).stream(range(total)), 1):
            use_threads(len(bag.features), worker.cores)
            outputs.append([model.predict([bag])[0] for model in models])
            of_bags.append(signature(bag.features))
            slides = self.samples[done - 1].slides
            cuts = np.cumsum([self.source.tiles(slide) for slide in slides[:-1]], dtype=int)
            of_slides |= dict(zip(slides, map(signature, np.split(bag.features, cuts)), strict=True))
            worker.progress("predict", done, total, f"{done}/{total} bags")
        alike = seen_by_content(self.model.slide_signatures(), np.stack(list(of_slides.values())))
        copies = {slide for slide, is_copy in zip(of_slides, alike, strict=True) if is_copy}
        return Inference(np.array(outputs).swapaxes(0, 1), self.model.reference().distances(np.stack(of_bags)), copies)


@dataclass(frozen=True)
class PredictionStep(RunStep):
    """`recognised` are the slides that ids or fingerprints tie to training. `unseen` describes all the others."""

    model: SavedModel
    features: FeatureSet
    cohort: Cohort
    evidence: EvidenceSettings
    recognised: set[str]
    unseen: str

    def fill(self, partial: Path, account: Account, engines: Engines) -> RunRecord:
        model, samples, slides = self.model.record, self.cohort.samples, list(self.features.stores)
        self.model.stored.copy_to(partial / "model")  # `explain` needs the very model.
        source = BagSource(self.folder, self.features.name, self.features.stamps(slides))
        found: Inference = on_a_worker(InferenceTask(self.model, source, samples), engines, "Predictions")
        task, seen = self.model.task, seen_samples(samples, self.recognised | found.copies)
        settings = model.settings | {"evidence": self.evidence.model_dump(mode="json")}
        own = {"level": self.cohort.level, "features": self.features.describe(slides), "settings": settings}
        record = self.record(
            PredictionRecord,
            account,
            **model.described() | own | {"versions": versions()},
            labelled=any(map(task.outcome.is_labelled, samples)),
            patients_known=self.cohort.patients_known,
            unseen=self.unseen,
            stamps=dict(source.stamps),
            parts=[PartRecord.of(self.model.part(samples, found.outputs, found.distances, seen, self.evidence))],
        )
        return write_tables(partial, record)
