"""The very models that made a run's predictions, and the stored bags that they were given. No encoder runs."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.workers.hardware import choose_device, usable_cores
from wsi_pipeline.runner.workers.worker import use_threads
from wsi_pipeline.stages.aggregate.bags import Bag, join_slides
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.evaluate.predictions import Part
from wsi_pipeline.stages.explain.attention import SlideAttention, TileLayout, attend, split_by_slide

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model

WITHOUT_ATTENTION = ("linear", "mean")  # They weigh all tiles alike, so torch need not be loaded to find that out.


class PredictedBag(NamedTuple):
    """One of a run's predictions: a row of one of its parts."""

    part: Part
    row: int

    @property
    def sample(self) -> Sample:
        return self.part.samples[self.row]


def predicted_bags(run: ScoredRun) -> dict[str, PredictedBag]:
    """Return a run's bags by their ids. One that several folds held out is taken from the first."""
    bags: dict[str, PredictedBag] = {}
    for part in run.all_parts:
        for row, sample in enumerate(part.samples):
            bags.setdefault(sample.id, PredictedBag(part, row))
    return bags


def tile_layouts(run: ScoredRun, sample: Sample) -> dict[str, TileLayout]:
    """Return the tiles that each of a sample's slides gave to its bag, without reading their features."""
    layouts = {}
    for slide in sample.slides:
        footprint = run.bags.store(slide).record.footprint
        layouts[slide] = TileLayout(run.bags.tiles(slide), run.bags.coords(slide), footprint)
    return layouts


class RunModels:
    """A run's models, which are loaded onto `device` when they are first needed."""

    def __init__(self, run: ScoredRun, device: str) -> None:
        self.run = run
        self._device = device
        self._cores = usable_cores()

    @cached_property
    def saved(self) -> SavedModel:
        return self.run.model()

    def of(self, part: Part) -> "list[Model]":
        """Return the model of the fold that held the part out, or the whole ensemble for new slides."""
        return self._ensemble if part.fold is None else [self._ensemble[part.fold]]

    def load_bag(self, sample: Sample) -> Bag:
        """Load a sample's bag, and give torch the threads that it is worth."""
        bag = join_slides(list(self.run.bags.slides(sample).values()))
        use_threads(len(bag.features), self._cores)
        return bag

    def attention(self, bag: PredictedBag) -> dict[str, SlideAttention]:
        """Return the attention on each of a bag's slides, with no evidence."""
        layouts = tile_layouts(self.run, bag.sample)
        if self.run.record.settings["network"]["aggregator"] in WITHOUT_ATTENTION:
            count = sum(layout.tiles for layout in layouts.values())
            weights = np.full(count, 1 / count)
        else:
            weights = attend(self.of(bag.part), self.load_bag(bag.sample)).weights
        return split_by_slide(layouts, weights, evidence={})

    @cached_property
    def _ensemble(self) -> "list[Model]":
        # It is looked for again, since a later run may have taken the name of the one that holds it.
        where_it_is = replace(self.saved, stored=self.run.saved_model().stored)
        return where_it_is.load_ensemble(choose_device(self._device))
