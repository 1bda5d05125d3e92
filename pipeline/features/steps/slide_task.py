"""A worker's unit of work: whatever one slide still lacks, from its tissue to its stores."""

import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.features.identity import KnownSlide
from wsi_pipeline.features.masking.masks import Regions, with_files
from wsi_pipeline.features.records import Tiles, Tissue
from wsi_pipeline.features.steps.extraction import Extracting
from wsi_pipeline.features.steps.slide_state import SlideSteps
from wsi_pipeline.features.steps.tiles import tile_grid
from wsi_pipeline.runner.files import FULL_DISK, Busy
from wsi_pipeline.runner.step import ensure, ensure_all, find, withdraw
from wsi_pipeline.runner.stored import Damaged, Stored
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
    """What a worker reports of a slide. `spent` has the tiles that it encoded, and the seconds that they took."""

    computed: bool = False
    spent: Counter[str] = field(default_factory=Counter)
    failure: str | None = None
    traceback: str | None = None


@dataclass(frozen=True)
class SlideTask:
    """Takes one slide as far as its keys say.

    Attributes:
        names: The slide's id, and any that its file had before.
        regions: Its own region files.
        weights: Those of each encoder, or none if the job stops before features.
        wait: Whether to wait for another job that is at this slide, rather than raise `Busy`.
    """

    steps: SlideSteps
    slide: KnownSlide
    names: tuple[str, ...]
    regions: Regions
    settings: Upstream
    jobs: JobSettings
    weights: tuple[Weights, ...]
    wait: bool = False

    @property
    def overlaps(self) -> bool:
        """Whether a worker may begin the next slide while it finishes this one."""
        return self.jobs.read_ahead is not False

    def __call__(self, worker: Worker) -> SlideOutcome:
        """Do the work. Whatever is wrong with this slide alone becomes its failure, and anything else is raised."""
        folder = self.steps.folder
        if not folder.locks.is_dir():
            raise UsageError(f"A worker cannot see {folder.root}. Put --out on a file system that all nodes share.")
        outcome = SlideOutcome()
        try:
            with blaming_user_code():
                self._compute(outcome, worker)
        except (SlideError, Damaged) as error:
            outcome.failure = str(error)
        except Exception as error:
            stops_the_job = isinstance(error, PipelineError | Busy) or getattr(error, "errno", None) in FULL_DISK
            if stops_the_job or spoils_the_process(error):
                raise
            outcome.failure = f"{type(error).__name__}: {error}"
            outcome.traceback = traceback.format_exc()
        return outcome

    def _compute(self, outcome: SlideOutcome, worker: Worker) -> None:
        began = time.monotonic()
        if self.steps.keys.until == "segment":
            self._tissue(outcome, worker)
            return
        tiles = find(self.steps.tiles, thorough=True)
        if not tiles:
            tissue = self._tissue(outcome, worker)
            tiles = ensure(self.steps.tiles, tissue, self.settings.tile, self.regions, wait=self.wait)
            outcome.computed |= tiles.fresh
        if tiles.record.empty:
            if not tiles.record.regions:  # Regions choose among a store's rows, and never remove the store.
                for step in self.steps.stores:
                    withdraw(step, self.wait)
        elif self.weights:
            self._extract(tiles, outcome, worker, began)

    def _tissue(self, outcome: SlideOutcome, worker: Worker) -> Stored[Tissue]:
        def load_encoders() -> None:
            """Load the encoders meanwhile if they are sure to be needed. Weights that do not fit stop the job here."""
            if self.weights and not all(step.earlier_stores(self.names) for step in self.steps.stores):
                self._feed(worker)

        tissue = ensure(
            self.steps.tissue, self.slide, self.settings, worker, self.jobs.stall_seconds, load_encoders, wait=self.wait
        )
        outcome.computed |= tissue.fresh
        return tissue

    def _extract(self, tiles: Stored[Tiles], outcome: SlideOutcome, worker: Worker, began: float) -> None:
        tissue = self._tissue(outcome, worker) if with_files(self.steps.regions) else None
        extracting = Extracting(
            known=self.slide,
            names=self.names,
            tiles=tiles.record,
            lay_tiles=lambda: self._tiles_to_encode(tiles, tissue),
            settings=self.settings,
            weights=self.weights,
            worker=worker,
            load_feed=lambda: self._feed(worker),
            stall_seconds=self.jobs.stall_seconds,
            since=began,
        )
        stores = ensure_all(self.steps.stores, extracting, self.wait)
        outcome.computed |= any(store.fresh for store in stores)
        outcome.spent = extracting.spent
        for step, stored in zip(self.steps.stores, stores, strict=True):
            if not stored.fresh:  # It may have been linked from another set.
                extracting.focus_step(step, stored.record).ensure_for_stored(worker)

    def _tiles_to_encode(self, tiles: Stored[Tiles], tissue: Stored[Tissue] | None) -> tuple[np.ndarray, np.ndarray]:
        """Return all tiles on the tissue, and a mask of those that the store must hold.

        Only --include spares any, as it may keep a hundredth of a slide. Excluded tiles are encoded, so that an
        exclusion can be changed or undone with no slide at hand. `tissue` is needed if regions chose the `tiles`.
        """
        if tissue is None:
            grid = tiles.array(".npy")
            return grid, np.ones(len(grid), bool)
        side = tiles.record.footprint
        min_tissue = self.settings.tile.min_tissue
        grid = tile_grid(tissue, side, self.settings.tile)
        masks = self.regions.masks(self.slide.id, grid, side, tiles.record.bounds, min_tissue)
        self.steps.tiles.confirm(self.regions)
        return grid, masks.get("include", np.ones(len(grid), bool))

    def _feed(self, worker: Worker) -> "Feed":
        """Return the encoders and the readers, which the worker keeps from one slide to the next."""
        extract = self.settings.extract
        stall_seconds = self.jobs.stall_seconds

        def load() -> "Feed":
            from wsi_pipeline.stages.extract.feed import load_feed

            return load_feed(self.weights, extract, worker.device, worker.readers(stall_seconds), worker.cores)

        return worker.keep((self.steps.keys.feature_sets, extract, stall_seconds, worker.requested_device), load)
