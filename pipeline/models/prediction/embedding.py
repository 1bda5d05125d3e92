"""A vector for each bag, as embeddings.npz."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.models.cohorts import reading_context
from wsi_pipeline.models.prediction.new_bags import BagsCommand, Made, NewBags
from wsi_pipeline.models.run_records import Account, EmbeddingRecord, RunRecord
from wsi_pipeline.models.run_step import RunStep, account_of, on_a_worker
from wsi_pipeline.models.runs import EMBEDDINGS, run_of
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.job import Counts, Job
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.runner.workers.choice import Engines
from wsi_pipeline.runner.workers.worker import Worker, use_threads
from wsi_pipeline.stages.cohort.new_slides import cohort_without_model
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.evaluate.confidence.familiarity import mean_feature
from wsi_pipeline.stages.tasks.catalogue import task_for

VERSION = 1
"""Part of the key of every run of embeddings. Raise it when the same call would give other vectors."""


@dataclass(frozen=True)
class EmbeddingTask:
    """On a worker, returns each bag's embeddings in a model's folds, or with no model its mean feature."""

    model: SavedModel | None
    source: BagSource
    samples: tuple[Sample, ...]

    def __call__(self, worker: Worker) -> np.ndarray:
        model = self.model
        networks = worker.keep(model.key, lambda: model.load_ensemble(worker.device)) if model else []
        vectors = []
        total = len(self.samples)
        for bag in self.source.bags(self.samples, 0).stream(range(total)):
            if networks:  # The folds' spaces are not aligned, so a mean of them would mean nothing.
                use_threads(len(bag.features), worker.cores)
                vectors.append(np.concatenate([network.embed(bag) for network in networks]))
            else:
                vectors.append(mean_feature(bag.features))
            worker.progress("embed", len(vectors), total, f"{len(vectors)}/{total} bags")
        return np.stack(vectors)


@dataclass(frozen=True)
class EmbeddingStep(RunStep):
    model: SavedModel | None
    bags: NewBags

    def fill(self, partial: Path, account: Account, engines: Engines) -> RunRecord:
        cohort = self.bags.cohort
        vectors = on_a_worker(EmbeddingTask(self.model, self.bags.source, cohort.samples), engines, "Embeddings")
        content = io.BytesIO()
        np.savez(content, ids=np.array([sample.id for sample in cohort.samples]), embeddings=vectors)
        write_atomic(partial / EMBEDDINGS, content.getvalue())
        return self.record(
            EmbeddingRecord,
            account,
            task=cohort.task,
            level=cohort.level,
            features=self.bags.described,
            settings=self.model.record.settings if self.model else {},
            stamps=dict(self.bags.source.stamps),
            samples=list(cohort.samples),
        )


@dataclass(frozen=True)
class Embed(BagsCommand):
    command = "embed"
    default_name = "embed"

    def read_cohort(self, slides: list[str]) -> Cohort:
        if self.model:
            return self.model.cohort(self.settings, slides, with_covariates=False)
        return cohort_without_model(self.settings.labels, slides, task_for, reading_context(self.settings))

    def make(self, job: Job, features: FeatureSet) -> Made:
        bags = self.open_bags(features)
        key = digest(VERSION, "embed", self.model and self.model.key, bags.key())
        step = EmbeddingStep(job.folder, name=self.name, key=key, model=self.model, bags=bags)
        account = account_of(features, bags.cohort, bags.warnings)
        run = run_of(job.folder, ensure(step, account, job.engines))
        job.count("Embeddings", Counts.all_of(len(bags.cohort.samples), run.stored.fresh))
        return Made(run, account)
