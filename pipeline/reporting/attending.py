"""A run's attention, from the stored bags and the very models that made its predictions. No encoder runs."""

from functools import cache

from wsi_pipeline.engines.hardware import usable_cores
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.evaluate.predictions import Part
from wsi_pipeline.stages.explain.attending import Attended, attend
from wsi_pipeline.stages.extract.store import SlideFeatures
from wsi_pipeline.training.bag_source import load_slide
from wsi_pipeline.training.runs import Run
from wsi_pipeline.training.saved_model import SavedModel
from wsi_pipeline.training.threads import use_threads


class Attender:
    def __init__(self, folder: OutputFolder, run: Run, device: str) -> None:
        self.folder, self.run, self._cores = folder, run, usable_cores()
        self._saved = SavedModel.open(run.path / "model")
        self._load = cache(lambda fold: self._saved.load_fold(fold, device))

    def models(self, part: Part) -> list:
        """Return the fold's model that held the part out, or the whole ensemble for new slides."""
        folds = range(len(self._saved.record["folds"])) if part.fold is None else [part.fold]
        return [self._load(fold) for fold in folds]

    def slides(self, sample: Sample) -> dict[str, SlideFeatures]:
        """Load a sample's slides, and give torch the threads that their bag is worth."""
        name, stamps = self.run.record["features"]["name"], self.run.record["stamps"]
        slides = {slide: load_slide(self.folder, name, slide, stamps[slide]) for slide in sample.slides}
        use_threads(sum(len(slide.features) for slide in slides.values()), self._cores)
        return slides

    def attend(self, part: Part, sample: Sample) -> Attended:
        return attend(self.models(part), self.slides(sample))
