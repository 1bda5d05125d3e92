"""The unit of work for a worker: whatever one slide still lacks."""

import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from wsi_pipeline.features.identity import KnownSlide
from wsi_pipeline.features.steps.extraction import Extracting
from wsi_pipeline.features.steps.slide_state import SlideSteps
from wsi_pipeline.runner.files import FULL_DISK, Busy
from wsi_pipeline.runner.step import ensure, ensure_all, find, withdraw
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.runner.workers.worker import Worker
from wsi_pipeline.settings.sections import JobSettings, Upstream
from wsi_pipeline.stages.common.errors import PipelineError, SlideError, UsageError
from wsi_pipeline.stages.common.gpu_errors import spoils_the_process
from wsi_pipeline.stages.common.user_code import blaming_user_code
from wsi_pipeline.stages.extract.encoders.weights import Weights

if TYPE_CHECKING:
    from wsi_pipeline.stages.extract.feed import Feed


@dataclass
class SlideOutcome:
    computed: bool = False
    spent: Counter[str] = field(default_factory=Counter)
    failure: str | None = None
    traceback: str | None = None


@dataclass(frozen=True)
class SlideTask:
    """`names` are the slide's id and any that its file had before."""

    steps: SlideSteps
    slide: KnownSlide
    names: tuple[str, ...]
    settings: Upstream
    jobs: JobSettings
    weights: tuple[Weights, ...]
    wait: bool = False

    @property
    def overlaps(self) -> bool:
        return self.jobs.read_ahead is not False

    def __call__(self, worker: Worker) -> SlideOutcome:
        """Turn whatever is wrong with this slide alone into its failure."""
        if not (folder := self.steps.folder).locks.is_dir():
            raise UsageError(f"A worker cannot see {folder.root}. Put --out on a file system that all nodes share.")
        outcome = SlideOutcome()
        try:
            with blaming_user_code():
                self._compute(outcome, worker)
        except (SlideError, Damaged) as error:
            outcome.failure = str(error)
        except Exception as error:
            of_the_job = isinstance(error, PipelineError | Busy) or getattr(error, "errno", None) in FULL_DISK
            if of_the_job or spoils_the_process(error):
                raise
            outcome.failure, outcome.traceback = f"{type(error).__name__}: {error}", traceback.format_exc()
        return outcome

    def _compute(self, outcome: SlideOutcome, worker: Worker) -> None:
        steps, stall_seconds, began = self.steps, self.jobs.stall_seconds, time.monotonic()

        def warm_up() -> None:
            """Load the encoders early if they are sure to be needed. Weights that do not fit stop the job here."""
            if self.weights and not all(step.earlier_stores(self.names) for step in steps.stores):
                self._feed(worker)

        if steps.plan.until == "segment" or not (tiles := find(steps.tiles, thorough=True)):
            tissue = ensure(steps.tissue, self.slide, self.settings, worker, stall_seconds, warm_up, wait=self.wait)
            outcome.computed = tissue.fresh
            if steps.plan.until == "segment":
                return
            tiles = ensure(steps.tiles, tissue, self.settings.tile, wait=self.wait)
            outcome.computed |= tiles.fresh
        if tiles.record.empty:
            for step in steps.stores:
                withdraw(step, self.wait)
        elif self.weights:
            feed = partial(self._feed, worker)
            fill = Extracting(
                self.slide, self.names, tiles, self.settings, self.weights, worker, feed, stall_seconds, began
            )
            outcome.computed |= any(store.fresh for store in ensure_all(steps.stores, fill, self.wait))
            outcome.spent = fill.spent

    def _feed(self, worker: Worker) -> "Feed":
        extract, stall_seconds = self.settings.extract, self.jobs.stall_seconds

        def load() -> "Feed":
            from wsi_pipeline.stages.extract.feed import load_feed

            return load_feed(self.weights, extract, worker.device, worker.readers(stall_seconds), worker.cores)

        return worker.keep((self.steps.plan.feature_sets, extract, stall_seconds, worker.requested_device), load)
