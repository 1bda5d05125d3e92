"""A run of `select`: a tile classifier from a few marked slides, and the regions that it finds in every slide."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.masking.masks import PlacedTiles, placed_tiles
from wsi_pipeline.features.masking.tile_rules import SELECTED, SELECTION_FILE
from wsi_pipeline.features.records import ClassifierRecord, Features
from wsi_pipeline.models.patterns.bag_reading import each_bag
from wsi_pipeline.models.run_records import Account, RunRecord, Scores, SelectRecord
from wsi_pipeline.models.run_step import RunStep, account_of
from wsi_pipeline.models.runs import REGIONS, SELECTION, Run
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.files import write_atomic, write_record
from wsi_pipeline.runner.job import Counts, Job
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.stages.cohort.identifiers import barcode_patient
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import SlideError, UsageError, listing
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.patterns.classifier import TileClassifier
from wsi_pipeline.stages.patterns.examples import Examples, Mark
from wsi_pipeline.stages.patterns.galleries import Galleries
from wsi_pipeline.stages.patterns.selection import (
    FEWEST_TILES,
    MarkedTiles,
    accuracy,
    can_learn,
    learn_selection,
    sample_marked,
    scored_tiles,
)
from wsi_pipeline.stages.segment.geojson import tissue_geojson
from wsi_pipeline.stages.tile.mask import tile_outlines
from wsi_pipeline.stages.tile.regions.folder import RegionFolder

VERSION = 1
"""Part of the key of every selection. Raise it when the same call would give other regions."""
MOST_FOLDS = 6
LOW_SENSITIVITY = 0.8
MANY_ALIKE = 0.05
COLOUR = [230, 60, 120]
SUREST = "Surely selected"
JUST_IN = "Only just selected"
JUST_OUT = "Only just left out"


@dataclass(frozen=True)
class SelectStep(RunStep):
    features: FeatureSet
    described: Features
    examples: Examples

    def fill(self, partial: Path, account: Account) -> RunRecord:
        marks, samples = self._read_examples()
        selection = learn_selection(list(samples.values()))
        held_out, metrics = self._held_out(marks, samples)
        table, galleries = self._write_regions(partial / REGIONS, selection.classifier)
        identity = self.described.identity
        learnt = ClassifierRecord(name=self.name, key=self.key, identity=identity, classifier=selection.classifier)
        write_record(partial / REGIONS / SELECTION_FILE, learnt)
        write_atomic(partial / SELECTION, write_csv(table))
        write_atomic(partial / "accuracy.csv", write_csv(held_out))
        write_record(partial / "metrics.json", Scores(metrics=metrics))
        return self.record(
            SelectRecord,
            account,
            features=self.described,
            stamps=self.features.stamps(self.features.stores),
            classifier=selection.classifier.key,
            learnt_from=list(marks),
            galleries=galleries.chosen(),
            classes=sorted(self.examples.folder.classes),
            alike=selection.alike,
            metrics=metrics,
            accuracy=held_out,
            table=table,
        )

    def _placed(self, slide: str) -> PlacedTiles:
        with _blaming(slide):
            return placed_tiles(self.features.source([slide]).store(slide))

    def _read_examples(self) -> tuple[dict[str, np.ndarray], dict[str, MarkedTiles]]:
        """Return the marks of all tiles of each marked slide, and the tiles to learn from."""
        marked = sorted(self.examples.folder.files)
        marks = {}
        samples = {}
        for slide, bag in each_bag(self.features.source(marked), marked, "Examples"):
            with _blaming(slide):
                marks[slide] = self.examples.marks(slide, *self._placed(slide))
            samples[slide] = sample_marked(bag.features, marks[slide], slides=len(marked))
        if not can_learn(list(samples.values())):
            examples = sum(int((own == Mark.EXAMPLE).sum()) for own in marks.values())
            if examples < FEWEST_TILES:
                raise UsageError(
                    f"Only {examples} tiles lie mostly inside the examples, and {FEWEST_TILES} are the fewest to learn "
                    "from. Draw more or larger regions, or extract again with a smaller --tile-size."
                )
            raise UsageError(
                "The examples touch nearly all tiles of their slides, so nothing shows what to leave out. "
                "Mark a slide that has other tissue too."
            )
        return marks, samples

    def _held_out(
        self, marks: Mapping[str, np.ndarray], samples: Mapping[str, MarkedTiles]
    ) -> tuple[list[Row], dict[str, Row]]:
        """Score each marked slide by a classifier of the others. Return a row for each, and the scores of all."""
        rows: dict[str, Row] = {
            slide: {"slide_id": slide, "example_tiles": int((own == Mark.EXAMPLE).sum())}
            for slide, own in marks.items()
        }
        truths = []
        scores = []
        for tested in self._folds(list(marks)):
            others = [sample for slide, sample in samples.items() if slide not in tested]
            if not can_learn(others):
                continue
            classifier = learn_selection(others).classifier
            for slide in tested:
                scored = scored_tiles(marks[slide])
                truths.append(marks[slide][scored] == Mark.EXAMPLE)
                scores.append(classifier.scores(self.features.source([slide]).load(slide).features)[scored, SELECTED])
                rows[slide] |= accuracy(truths[-1], scores[-1])
        pooled = accuracy(np.concatenate(truths), np.concatenate(scores)) if truths else {}
        return list(rows.values()), {name: {"mean": value, "ci95": None} for name, value in pooled.items()}

    def _folds(self, slides: Sequence[str]) -> list[list[str]]:
        """Copies of one file, and the slides of one TCGA patient, are held out together."""
        owners = {slide: barcode_patient(slide) or self.features.stores[slide].fingerprint for slide in slides}
        in_order = list(dict.fromkeys(owners.values()))
        folds = (in_order[fold::MOST_FOLDS] for fold in range(min(MOST_FOLDS, len(in_order))))
        return [[slide for slide in slides if owners[slide] in fold] for fold in folds]

    def _write_regions(self, folder: Path, classifier: TileClassifier) -> tuple[list[Row], Galleries]:
        """Write a file for every slide, even if it is empty. Return a row for each, and the tiles to show."""
        table = []
        galleries = Galleries([SUREST, JUST_IN, JUST_OUT])
        for slide, bag in each_bag(self.features.source(), list(self.features.stores), "Regions"):
            coords, footprint, bounds = self._placed(slide)
            scores = classifier.scores(bag.features)[:, SELECTED]
            selected = scores > 0
            outlines = tile_outlines(coords[selected], footprint)
            document = tissue_geojson(outlines, bounds[:2] if bounds else (0, 0), {"name": self.name, "color": COLOUR})
            write_atomic(folder / f"{slide}.geojson", json.dumps(document))
            galleries.offer(SUREST, slide, coords, selected, -scores)
            galleries.offer(JUST_IN, slide, coords, selected, scores)
            galleries.offer(JUST_OUT, slide, coords, ~selected, -scores)
            mpp = self.features.stores[slide].slide_mpp
            table.append(
                {
                    "slide_id": slide,
                    "tiles": len(selected),
                    "selected_tiles": int(selected.sum()),
                    "selected_share": float(selected.mean()),
                    "selected_mm2": outlines.area * (mpp / 1000) ** 2 if mpp else None,
                    "regions": len(outlines.geoms),
                }
            )
        return table, galleries


def select_in_set(
    job: Job, name: str, examples_folder: Path, classes: Sequence[str], features: FeatureSet
) -> tuple[Run[SelectRecord], Account]:
    """Learn a selection from a folder of regions and apply it to the whole set, or reuse the run that did.

    Args:
        job: The call's job.
        name: The name of the run, which is also the class of its regions.
        examples_folder: The region files.
        classes: The classes of region that are examples, if the call names them.
        features: The set, with no masks.
    """
    slides = list(features.stores)
    regions = RegionFolder.open(examples_folder, slides, classes, "--examples")
    if regions.unused:
        warn(
            f"These files in {regions.path} are of no slide with features, and are not read: {listing(regions.unused)}"
        )
    with _blaming("--examples"):
        examples = Examples.of(regions, name)
        drawn = {slide: examples.folder.key(slide) for slide in examples.folder.files}
    described = features.describe(slides)
    basis = [described.model_dump(exclude={"settings"}), features.stamps(slides), drawn]
    step = SelectStep(job.folder, name, digest(VERSION, "select", name, basis), features, described, examples)
    cohort = Cohort(task="", level="slide", samples=tuple(Sample(slide, (slide,), slide) for slide in slides))
    account = account_of(features, cohort, warnings=[])
    run: Run[SelectRecord] = Run(job.folder, ensure(step, account))
    job.count("Bags", Counts.all_of(len(slides), run.stored.fresh))

    warnings = _doubts(run.record)
    for warning in warnings:
        warn(warning)
    return run, account.model_copy(update={"warnings": warnings})


def _doubts(record: SelectRecord) -> list[str]:
    sensitivity = record.metrics.get("sensitivity", {}).get("mean")
    if sensitivity is None:
        return ["Its accuracy is not known: that takes examples on two slides or more."]
    doubts = []
    if sensitivity < LOW_SENSITIVITY:
        doubts.append(f"It finds only {sensitivity:.0%} of the examples on other slides. Mark more slides.")
    if record.alike >= MANY_ALIKE:
        doubts.append(
            f"{record.alike:.0%} of the marked slides' unmarked tiles look like the examples, and did not count as "
            "counter-examples. If the outlines are not complete, draw some for a truer specificity and precision. "
            "If they are, these features do not tell the two apart."
        )
    return doubts


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    """One slide's fault stops a selection, which would otherwise be learnt from less than was drawn."""
    try:
        yield
    except SlideError as error:
        raise UsageError(f"{subject}: {error}") from error
