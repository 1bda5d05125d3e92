"""Running a saved model's networks on stored bags, on a worker."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.workers.worker import Worker, use_threads
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.evaluate.confidence.familiarity import mean_feature


class Inference(NamedTuple):
    outputs: np.ndarray  # [folds, samples, ...]
    bag_means: np.ndarray  # each sample's mean feature
    slide_means: dict[str, np.ndarray]  # each slide's


@dataclass(frozen=True)
class InferenceTask:
    model: SavedModel
    source: BagSource
    samples: tuple[Sample, ...]

    def __call__(self, worker: Worker) -> Inference:
        networks = worker.keep(self.model.key, lambda: self.model.load_ensemble(worker.device))
        outputs = []
        bag_means = []
        slide_means: dict[str, np.ndarray] = {}
        total = len(self.samples)
        for done, bag in enumerate(self.source.bags(self.samples, 0).stream(range(total)), 1):
            use_threads(len(bag.features), worker.cores)
            outputs.append([network.predict([bag])[0] for network in networks])
            bag_means.append(mean_feature(bag.features))
            slides = self.samples[done - 1].slides
            if len(slides) == 1:
                slide_means[slides[0]] = bag_means[-1]
            else:
                cuts = np.cumsum([self.source.tiles(slide) for slide in slides[:-1]], dtype=int)
                slide_means |= dict(zip(slides, map(mean_feature, np.split(bag.features, cuts)), strict=True))
            worker.progress("predict", done, total, f"{done}/{total} bags")
        return Inference(np.array(outputs).swapaxes(0, 1), np.stack(bag_means), slide_means)
