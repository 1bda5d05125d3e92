"""A vector for each bag, as embeddings.npz."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.models.run_records import Account, EmbeddingRecord, RunRecord
from wsi_pipeline.models.run_step import RunStep, on_a_worker
from wsi_pipeline.models.runs import EMBEDDINGS
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.workers.choice import Engines
from wsi_pipeline.runner.workers.worker import Worker, use_threads
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.evaluate.confidence.familiarity import signature


@dataclass(frozen=True)
class EmbeddingTask:
    model: SavedModel | None
    source: BagSource
    samples: tuple[Sample, ...]

    def __call__(self, worker: Worker) -> np.ndarray:
        model, rows, total = self.model, [], len(self.samples)
        folds = model and worker.keep(model.key, lambda: model.load_ensemble(worker.device))
        for bag in self.source.bags(self.samples, 0).stream(range(total)):
            if folds:  # Their spaces are not aligned, so a mean of them would mean nothing.
                use_threads(len(bag.features), worker.cores)
                rows.append(np.concatenate([fold.embed(bag) for fold in folds]))
            else:
                rows.append(signature(bag.features))
            worker.progress("embed", len(rows), total, f"{len(rows)}/{total} bags")
        return np.stack(rows)


@dataclass(frozen=True)
class EmbeddingStep(RunStep):
    model: SavedModel | None
    features: FeatureSet
    cohort: Cohort

    def fill(self, partial: Path, account: Account, engines: Engines) -> RunRecord:
        cohort, slides = self.cohort, list(self.features.stores)
        source = BagSource(self.folder, self.features.name, self.features.stamps(slides))
        vectors = on_a_worker(EmbeddingTask(self.model, source, cohort.samples), engines, "Embeddings")
        np.savez(content := io.BytesIO(), ids=np.array([sample.id for sample in cohort.samples]), embeddings=vectors)
        (partial / EMBEDDINGS).write_bytes(content.getvalue())
        return self.record(
            EmbeddingRecord,
            account,
            task=cohort.task,
            level=cohort.level,
            features=self.features.describe(slides),
            settings=self.model.record.settings if self.model else {},
            stamps=dict(source.stamps),
            samples=list(cohort.samples),
        )
