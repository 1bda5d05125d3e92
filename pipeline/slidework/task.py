"""The unit of work for a worker: whatever one slide still lacks."""

import traceback
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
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

if TYPE_CHECKING:
    from wsi_pipeline.slidework.extraction import Target
    from wsi_pipeline.stages.slides.slide import Slide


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
        # Loaded first: weights that do not fit stop the job before any slide is read.
        targets = (
            worker.keep(
                (self.plan.feature_sets, self.settings.extract.precision, worker.requested_device),
                lambda: self._load(worker),
            )
            if self.weights
            else []
        )
        outcome = SlideOutcome()
        try:
            with disk_errors(self.folder.root), self.folder.lock("slide", self.slide.id, wait=self.wait):
                self._guarded(targets, outcome, worker)
        except Busy as busy:
            return busy
        return outcome

    def _load(self, worker: Worker) -> "list[Target]":
        import torch

        from wsi_pipeline.slidework.extraction import Target
        from wsi_pipeline.stages.extract.encoder import Encoder

        torch.set_num_threads(worker.cores)
        return [
            Target(name, weights, Encoder(weights, worker.device, self.settings.extract.precision))
            for name, weights in zip(self.plan.feature_sets, self.weights, strict=True)
        ]

    def _guarded(self, targets: "list[Target]", outcome: SlideOutcome, worker: Worker) -> None:
        """Turn whatever is wrong with this slide alone into its failure."""
        try:
            with worker.watchdog(self.settings.jobs.stall_seconds), ExitStack() as stack:
                self._compute(targets, outcome, worker, stack)
        except SlideError as error:
            outcome.failure = str(error)
        except Exception as error:
            if isinstance(error, PipelineError) or getattr(error, "errno", None) in FULL_DISK:
                raise
            outcome.failure, outcome.traceback = f"{type(error).__name__}: {error}", traceback.format_exc()

    def _compute(self, targets: "list[Target]", outcome: SlideOutcome, worker: Worker, stack: ExitStack) -> None:
        from wsi_pipeline.slidework.preparation import segment_slide, tile_slide
        from wsi_pipeline.stages.slides.opening import open_slide

        @cache
        def opened() -> "Slide":
            return stack.enter_context(open_slide(self.slide.path))

        stored, until = StoredSlide(self.folder, self.plan, self.slide.id, self.slide.source), self.plan.until
        tiles = None if until == "segment" else stored.tiles()
        if tiles is None:
            if not (tissue := stored.tissue()):
                tissue = segment_slide(opened(), self.slide, stored, self.settings, worker)
                outcome.computed.append("segment")
            if until == "segment":
                return
            tiles = tile_slide(tissue, stored, self.settings)
            outcome.computed.append("tile")
        missing = [target for target in targets if not stored.features(target.feature_set)]
        if missing and not tiles["empty"]:
            from wsi_pipeline.slidework.extraction import extract_slide

            outcome.spent = extract_slide(opened(), stored, tiles, missing, self.settings, worker)
            outcome.computed.append("extract")
