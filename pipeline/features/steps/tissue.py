"""A slide's outlines and their preview."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from wsi_pipeline.features.identity import KnownSlide
from wsi_pipeline.features.records import Tissue
from wsi_pipeline.features.steps.slide_step import OutlineStep
from wsi_pipeline.runner.workers.worker import Worker, watchdog
from wsi_pipeline.settings.sections import Upstream
from wsi_pipeline.stages.segment.region_files import region_files
from wsi_pipeline.stages.segment.survey import survey_slide


class TissueStep(OutlineStep[Tissue]):
    kind, stage = Tissue, "tissue"

    def fill(
        self,
        partial: Path,
        known: KnownSlide,
        settings: Upstream,
        worker: Worker,
        stall_seconds: float,
        meanwhile: Callable[[], object],
    ) -> Tissue:
        """A reader process does the work, which leaves this one free for something `meanwhile`."""
        told = settings.slides.model_copy(update={"slide_mpp": known.file.mpp or settings.slides.slide_mpp})
        arguments = (known.file.path, told, settings.segment, region_files(known.id, settings.segment), worker.cores)
        with ThreadPoolExecutor(1) as pool:
            readers = worker.readers(stall_seconds)
            surveying = pool.submit(lambda: readers.call(survey_slide, *arguments, alive=watchdog.alive))
            meanwhile()
        found = asdict(surveying.result())
        known.confirm(settings.segment)
        (partial / ".geojson").write_bytes(found.pop("geojson"))
        (partial / ".jpg").write_bytes(found.pop("preview"))
        return Tissue(source=known.source, fingerprint=known.fingerprint, **found)
