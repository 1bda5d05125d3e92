"""A run of `explore`: the patterns among a cohort's tiles, and how much of each slide they make up.

The bags are read twice, one at a time: for a sample of tiles to find the patterns in, and to count every tile.
Label tables change no pattern, so what goes with their columns is a result of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.masking.tile_rules import PATTERNS_FILE
from wsi_pipeline.features.records import ClassifierRecord, Features
from wsi_pipeline.models.cohorts import reading_context, without_forgotten
from wsi_pipeline.models.derived import DerivedStep, derived_place
from wsi_pipeline.models.patterns.bag_reading import each_bag
from wsi_pipeline.models.run_records import Account, Derived, ExploreRecord, RunRecord
from wsi_pipeline.models.run_step import RunStep, account_of
from wsi_pipeline.models.runs import SHARES, Run
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.files import write_array, write_atomic, write_record
from wsi_pipeline.runner.job import Counts, Job
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.cohort.new_slides import cohort_without_model
from wsi_pipeline.stages.cohort.reader import CohortReader
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.confidence.outliers import outlier_scores
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.patterns.associations import Columns, associations, read_columns
from wsi_pipeline.stages.patterns.clustering import Patterns, pattern_title, sample_sizes
from wsi_pipeline.stages.patterns.galleries import Galleries
from wsi_pipeline.stages.tasks.catalogue import task_for

VERSION = 1
"""Part of the key of every run of `explore`. Raise it when the same call would give other patterns."""
TILE_COUNTS = "counts.npy"  # [slides, patterns], in the order of the record's stamps
MEAN_FEATURES = "means.npy"  # [slides, width], in the same order
ASSOCIATIONS = "associations"
OF_THE_SLIDES = {"file", "slide_column", "patient_column", "patient_pattern", "where", "exclude_slides"}
"""The label settings that choose slides and name their patients."""


class AssociationsRecord(Derived):
    """The columns of the latest call's tables, in the order of the run's slides, and the patterns that go with them."""

    columns: Columns
    table: list[Row]


@dataclass(frozen=True)
class ExploreStep(RunStep):
    features: FeatureSet
    described: Features
    source: BagSource
    count: int

    def fill(self, partial: Path, account: Account) -> RunRecord:
        slides = list(self.source.stamps)
        patterns = Patterns.fit(self._sample(slides), self.count)
        counts = np.zeros((len(slides), self.count), np.int64)
        means = np.zeros((len(slides), self.described.width), np.float32)
        typical = Galleries(map(pattern_title, range(self.count)))
        for row, (slide, bag) in enumerate(each_bag(self.source, slides, "Patterns")):
            found, distances, means[row] = patterns.assign(bag.features)
            counts[row] = np.bincount(found, minlength=self.count)
            for pattern in np.unique(found):
                typical.offer(pattern_title(pattern), slide, bag.coords, found == pattern, distances)

        unlike = outlier_scores(means)
        write_array(partial / MEAN_FEATURES, means)
        write_array(partial / TILE_COUNTS, counts)
        write_atomic(partial / SHARES, write_csv(share_rows(slides, counts)))
        identity = self.described.identity
        learnt = ClassifierRecord(name=self.name, key=self.key, identity=identity, classifier=patterns.classifier)
        write_record(partial / PATTERNS_FILE, learnt)
        return self.record(
            ExploreRecord,
            account,
            features=self.described,
            stamps=dict(self.source.stamps),
            classifier=patterns.classifier.key,
            learnt_from=slides,
            galleries=typical.chosen(),
            outliers={slides[row]: unlike[row] for row in np.argsort(-unlike) if unlike[row] > 1},
        )

    def _sample(self, slides: Sequence[str]) -> np.ndarray:
        sizes = sample_sizes([self.features.tiles(slide) for slide in slides], self.described.width)
        sample = np.empty((sizes.sum(), self.described.width), np.float32)
        random = np.random.default_rng(0)
        parts = np.split(sample, sizes.cumsum()[:-1])
        for (_, bag), part in zip(each_bag(self.source, slides, "Sample"), parts, strict=True):
            part[:] = bag.features[random.choice(len(bag.features), len(part), replace=False)]
        return sample


class AssociationsStep(DerivedStep[AssociationsRecord]):
    kind = AssociationsRecord

    def fill(self, partial: Path, samples: Sequence[Sample], columns: Columns) -> AssociationsRecord:
        table = associations(shares_of(self.run.stored.array(TILE_COUNTS)), samples, columns)
        if table:
            write_atomic(partial / f"{ASSOCIATIONS}.csv", write_csv(table))
        return AssociationsRecord(key=self.key, columns=columns, table=table)


def explore_set(
    job: Job, name: str, count: int, settings: Settings, features: FeatureSet
) -> tuple[Run[ExploreRecord], Account]:
    """Find `count` patterns and what they go with, or reuse them. Also return what became of the call's slides."""
    cohort, columns = _read_tables(settings, features)
    slides = cohort.slides
    warnings = [*features.warnings(slides), *cohort.warnings]
    for warning in warnings:
        warn(warning)
    account = account_of(features, cohort, warnings)
    described = features.describe(slides)
    source = features.source(slides)
    key = digest(VERSION, "explore", count, described.model_dump(exclude={"settings"}), dict(source.stamps))
    step = ExploreStep(job.folder, name, key, features=features, described=described, source=source, count=count)
    run: Run[ExploreRecord] = Run(job.folder, ensure(step, account))
    job.count("Bags", Counts.all_of(len(slides), run.stored.fresh))

    basis = digest(VERSION, columns, [sample.patient for sample in cohort.samples])
    ensure(AssociationsStep(job.folder, run, ASSOCIATIONS, basis), cohort.samples, columns)
    return run, account


def associations_of(run: Run[ExploreRecord]) -> AssociationsRecord:
    """Return what the latest call found to go with the run's patterns."""
    found = derived_place(run, ASSOCIATIONS).read_record(AssociationsRecord)
    return found or AssociationsRecord(key="", columns={}, table=[])


def shares_of(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(1, keepdims=True)


def share_rows(slides: Sequence[str], counts: np.ndarray) -> list[Row]:
    """Return the rows of shares.csv."""
    return [
        {"slide_id": slide} | {f"pattern_{number}": share for number, share in enumerate(shares, 1)}
        for slide, shares in zip(slides, shares_of(counts).tolist(), strict=True)
    ]


def _read_tables(settings: Settings, features: FeatureSet) -> tuple[Cohort, Columns]:
    """Return a sample for each slide that the tables keep, and the columns to test."""
    slides = list(features.stores)
    context = reading_context(settings)
    labels = LabelSettings(**settings.labels.model_dump(include=OF_THE_SLIDES))
    cohort = without_forgotten(cohort_without_model(labels, slides, task_for, context), features.folder)
    return cohort, read_columns(CohortReader(settings.labels, slides, context), cohort.samples)
