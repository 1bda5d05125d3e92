"""The unit of work for a worker: whatever one slide still lacks."""

import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from wsi_pipeline.engines.worker import Worker
from wsi_pipeline.files import FULL_DISK, Busy, Record, disk_errors
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.settings import Settings
from wsi_pipeline.slidework.identity import KnownSlide
from wsi_pipeline.slidework.plan import Plan, Stage
from wsi_pipeline.slidework.state import StoredSlide
from wsi_pipeline.stages.errors import PipelineError, SlideError, UsageError
from wsi_pipeline.stages.extract.weights import Weights
from wsi_pipeline.stages.gpu_errors import spoils_the_process

if TYPE_CHECKING:
    from wsi_pipeline.stages.extract.feed import Feed


@dataclass
class SlideOutcome:
    computed: list[Stage] = field(default_factory=list)
    spent: Record = field(default_factory=dict)
    failure: str | None = None
    traceback: str | None = None


@dataclass(frozen=True)
class SlideTask:
    folder: OutputFolder
    plan: Plan
    settings: Settings
    weights: tuple[Weights, ...]
    slide: KnownSlide
    wait: bool = False

    def __call__(self, worker: Worker) -> SlideOutcome | Busy:
        if not self.folder.locks.is_dir():
            raise UsageError(
                f"A worker cannot see {self.folder.root}. Put --out on a file system that all nodes share."
            )
        outcome = SlideOutcome()
        try:
            with disk_errors(self.folder.root), self.folder.lock("slide", self.slide.id, wait=self.wait):
                self._guarded(outcome, worker)
        except Busy as busy:
            return busy
        return outcome

    @property
    def overlaps(self) -> bool:
        return self.settings.jobs.read_ahead is not False

    def _guarded(self, outcome: SlideOutcome, worker: Worker) -> None:
        """Turn whatever is wrong with this slide alone into its failure."""
        try:
            self._compute(outcome, worker)
        except SlideError as error:
            outcome.failure = str(error)
        except Exception as error:
            if isinstance(error, PipelineError) or getattr(error, "errno", None) in FULL_DISK:
                raise
            if spoils_the_process(error):
                raise
            outcome.failure, outcome.traceback = f"{type(error).__name__}: {error}", traceback.format_exc()

    def _compute(self, outcome: SlideOutcome, worker: Worker) -> None:
        from wsi_pipeline.slidework.preparation import store_tissue, survey, tile_slide

        stored, until = StoredSlide(self.folder, self.plan, self.slide.id, self.slide.source), self.plan.until
        began, tiles = time.monotonic(), None if until == "segment" else stored.tiles()
        tissue = None if tiles else stored.tissue()
        with ThreadPoolExecutor(1) as meanwhile:
            surveying = None if tiles or tissue else meanwhile.submit(survey, self.slide, self.settings, worker)
            feed = self._feed(worker) if self.weights else None  # Weights that do not fit stop the job here.
        if surveying:
            tissue = store_tissue(surveying.result(), self.slide, stored)
            outcome.computed.append("segment")
        if tissue and until != "segment":
            tiles = tile_slide(tissue, stored, self.settings)
            outcome.computed.append("tile")
        sets = dict(enumerate(zip(self.plan.feature_sets, self.weights, strict=False)))
        missing = {index: each for index, each in sets.items() if not stored.features(each[0])}
        if feed and tiles and missing and not tiles["empty"]:
            from wsi_pipeline.slidework.extraction import extract_slide

            outcome.spent = extract_slide(self.slide.path, stored, tiles, missing, feed, self.settings, worker, began)
            outcome.computed.append("extract")

    def _feed(self, worker: Worker) -> "Feed":
        extract, stall_seconds = self.settings.extract, self.settings.jobs.stall_seconds

        def load() -> "Feed":
            from wsi_pipeline.stages.extract.feed import load_feed

            return load_feed(self.weights, extract, worker.device, worker.readers(stall_seconds), worker.cores)

        return worker.keep((self.plan.feature_sets, extract, stall_seconds, worker.requested_device), load)
