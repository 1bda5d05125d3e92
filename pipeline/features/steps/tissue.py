"""The step that finds a slide's tissue, and stores its outlines and their preview."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from wsi_pipeline.features.identity import KnownSlide
from wsi_pipeline.features.records import Tissue
from wsi_pipeline.features.steps.slide_step import OutlineStep
from wsi_pipeline.runner.workers.worker import Worker, watchdog
from wsi_pipeline.settings.sections import Upstream
from wsi_pipeline.stages.segment.survey import survey_slide


class TissueStep(OutlineStep[Tissue]):
    kind = Tissue

    @property
    def directory(self) -> Path:
        return self.folder.root / "tissue" / self.keys.tissue

    def fill(
        self,
        partial: Path,
        known: KnownSlide,
        settings: Upstream,
        worker: Worker,
        stall_seconds: float,
        meanwhile: Callable[[], object],
    ) -> Tissue:
        """Have a reader process survey the slide, while this process runs `meanwhile`."""
        told = settings.slides.model_copy(update={"slide_mpp": known.file.mpp or settings.slides.slide_mpp})
        readers = worker.readers(stall_seconds)
        with ThreadPoolExecutor(1) as pool:
            surveying = pool.submit(
                readers.call, survey_slide, known.file.path, told, settings.segment, worker.cores, alive=watchdog.alive
            )
            meanwhile()
        survey = asdict(surveying.result())
        known.confirm()
        (partial / ".geojson").write_bytes(survey.pop("geojson"))
        (partial / ".jpg").write_bytes(survey.pop("preview"))
        return Tissue(source=known.source, fingerprint=known.fingerprint, **survey)
