"""A run's attention, from the stored bags and the very models that made its predictions. No encoder runs."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from wsi_pipeline.engines.hardware import usable_cores
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.stages.aggregate.bags import Bag, join_slides
from wsi_pipeline.stages.aggregate.cohort.samples import Sample
from wsi_pipeline.stages.explain.attention import percentiles
from wsi_pipeline.stages.extract.store import SlideFeatures
from wsi_pipeline.training.bag_source import load_slide
from wsi_pipeline.training.runs import Part, Run
from wsi_pipeline.training.saved_model import SavedModel
from wsi_pipeline.training.threads import use_threads


@dataclass(frozen=True)
class SlideAttention:
    """Weights sum to 1, and ranks run from 0 to 100, over the whole bag: a patient's slides share them."""

    id: str
    coords: np.ndarray | None
    footprint: int | None
    weights: np.ndarray
    ranks: np.ndarray


@dataclass(frozen=True)
class Attended:
    bag: Bag
    output: np.ndarray
    weights: np.ndarray
    slides: list[SlideAttention]


class Attender:
    def __init__(self, folder: OutputFolder, run: Run, device: str) -> None:
        self.folder, self.run, self._cores = folder, run, usable_cores()
        self._saved = SavedModel.open(run.path / "model")
        self._load = cache(lambda fold: self._saved.load_fold(fold, device))

    def models(self, part: Part) -> list:
        """Return the fold's model that held the part out, or the whole ensemble for new slides."""
        folds = range(len(self._saved.record["folds"])) if part.fold is None else [part.fold]
        return [self._load(fold) for fold in folds]

    def predict(self, part: Part, bag: Bag) -> np.ndarray:
        return np.mean([model.predict([bag])[0] for model in self.models(part)], axis=0)

    def attend(self, part: Part, sample: Sample) -> Attended:
        record = self.run.record
        slides: list[SlideFeatures] = [
            load_slide(self.folder, record["features"]["name"], slide, record["stamps"][slide])
            for slide in sample.slides
        ]
        bag = join_slides(slides)
        use_threads(len(bag.features), self._cores)
        outputs, attentions = zip(*(model.attend(bag) for model in self.models(part)), strict=True)
        weights, cuts = np.mean(attentions, axis=0), np.cumsum([len(slide.features) for slide in slides])[:-1]
        pieces = zip(sample.slides, slides, np.split(weights, cuts), np.split(percentiles(weights), cuts), strict=True)
        each = [SlideAttention(name, slide.coords, slide.footprint, *values) for name, slide, *values in pieces]
        return Attended(bag, np.mean(outputs, axis=0), weights, each)
