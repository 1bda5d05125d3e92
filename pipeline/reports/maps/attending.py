"""A run's attention, from the stored bags and the very models that made its predictions. No encoder runs."""

from functools import cached_property
from typing import TYPE_CHECKING

from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.workers.hardware import choose_device, usable_cores
from wsi_pipeline.runner.workers.worker import use_threads
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.evaluate.predictions import Part
from wsi_pipeline.stages.explain.attending import Attended, attend
from wsi_pipeline.stages.extract.store import SlideFeatures

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model


class Attender:
    def __init__(self, run: ScoredRun, device: str) -> None:
        self.run, self._device, self._cores = run, device, usable_cores()

    @cached_property
    def saved(self) -> SavedModel:
        return self.run.model()

    @cached_property
    def _ensemble(self) -> "list[Model]":
        moved = self.saved.stored.place.root.parent != self.run.path
        return (self.run.model() if moved else self.saved).load_ensemble(choose_device(self._device))

    def models(self, part: Part) -> "list[Model]":
        """Return the fold's model that held the part out, or the whole ensemble for new slides."""
        return self._ensemble if part.fold is None else [self._ensemble[part.fold]]

    def slides(self, sample: Sample) -> dict[str, SlideFeatures]:
        """Load a sample's slides, and give torch the threads that their bag is worth."""
        slides = self.run.bags.slides(sample)
        use_threads(sum(len(slide.features) for slide in slides.values()), self._cores)
        return slides

    def attend(self, part: Part, sample: Sample) -> Attended:
        return attend(self.models(part), self.slides(sample))
