"""The step that stores the focus of a store's tiles. Extraction measures it in passing; any other tile is read."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.features.bags import load_coords
from wsi_pipeline.features.focus import FOCUS_VERSION, Focus, find_focus, focus_place, is_blurred
from wsi_pipeline.features.places import store_place
from wsi_pipeline.features.records import ExtractedStore, Store
from wsi_pipeline.runner.console import ProgressDisplay, say
from wsi_pipeline.runner.files import write_array
from wsi_pipeline.runner.job import Job
from wsi_pipeline.runner.step import Step, ensure
from wsi_pipeline.runner.stored import Damaged, Place, Stored
from wsi_pipeline.runner.workers.worker import Crash, Worker
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.remote.location import Location

if TYPE_CHECKING:
    from wsi_pipeline.stages.slides.reading.tiles import Colour, ReadMode

FocusByCorner = dict[tuple[int, int], float]


@dataclass(frozen=True)
class FocusStep(Step[Focus]):
    """The focus of one store.

    Attributes:
        path: The slide's file.
        former_names: The ids that its file had before.
    """

    feature_set: str
    slide: str
    store: ExtractedStore
    path: Location
    stall_seconds: float
    former_names: Sequence[str] = ()
    kind = Focus

    @property
    def place(self) -> Place:
        return focus_place(self.folder.feature_set(self.feature_set), self.slide)

    @property
    def subject(self) -> tuple[str, ...]:
        return "focus", self.slide

    def accepts(self, record: Focus) -> bool:
        return record.is_of(self.store)

    def ensure_for_stored(self, worker: Worker, wait: bool = True) -> None:
        """Give a finished store its focus, unless it has it."""
        coords = load_coords(Stored(store_place(self.folder.feature_set(self.feature_set), self.slide), self.store))
        assert coords is not None
        ensure(self, coords, {}, worker, wait=wait)

    def fill(self, partial: Path, coords: np.ndarray, measured: FocusByCorner, worker: Worker) -> Focus:
        """Take the tiles that extraction has `measured`, then those of earlier results, and read the rest."""
        known = measured if len(measured) >= len(coords) else self._earlier() | measured
        focus = np.array([known.get((x, y), np.nan) for x, y in coords.tolist()])
        lacking = np.isnan(focus)
        if lacking.any():
            focus[lacking] = self._read(coords[lacking], worker)
        write_array(partial / ".npy", np.c_[coords, focus])
        share = float(is_blurred(focus).mean())
        return Focus(version=FOCUS_VERSION, stamp=self.store.stamp, pixels=self._pixels, blurred_share=share)

    @property
    def _pixels(self) -> str:
        store = self.store
        reading = store.identity.model_dump(include={"tile_size", "mpp", "read", "colour"})
        return digest(FOCUS_VERSION, store.fingerprint, store.footprint, reading)

    def _earlier(self) -> FocusByCorner:
        """Return what was measured of the same pixels for any other store."""
        known: FocusByCorner = {}
        for feature_set in sorted(self.folder.root.glob("features/*/")):
            for name in (self.slide, *self.former_names):
                stored = focus_place(feature_set, name).open(Focus)
                if stored and stored.record.pixels == self._pixels:
                    with suppress(Damaged):
                        known |= {(int(x), int(y)): focus for x, y, focus in stored.array(".npy").tolist()}
        return known

    def _read(self, coords: np.ndarray, worker: Worker) -> list[float]:
        from wsi_pipeline.stages.extract.focus import measuring_side, read_focus

        identity = self.store.identity
        footprint = self.store.footprint
        assert footprint
        readers = worker.readers(self.stall_seconds)
        read: ReadMode = "fast" if identity.read == "fast" else "exact"
        colour: Colour = "icc" if identity.colour else None
        encoder_side = self.store.preprocessing.get("resize")
        source = readers.source(self.path, footprint, identity.tile_size, read, colour, encoder_side)
        side = measuring_side(identity.tile_size * identity.mpp, source)
        focus: list[float] = []
        for piece in read_focus(readers, source, coords, side, worker.cores):
            focus += piece
            worker.progress(self.slide, len(focus), len(coords), f"focus of {len(focus)}/{len(coords)} tiles")
        return focus


@dataclass(frozen=True)
class FocusTask:
    """A worker's unit of work for a slide that has its features, and no focus. It returns why it failed, if it did."""

    step: FocusStep
    wait: bool = False

    def __call__(self, worker: Worker) -> str | None:
        try:
            self.step.ensure_for_stored(worker, self.wait)
        except (SlideError, Damaged) as error:
            return str(error)
        return None


def lacking_focus(feature_set: Path, stores: Mapping[str, Store]) -> dict[str, ExtractedStore]:
    """Return the stores whose focus could be measured, and has not been."""
    return {
        slide: store
        for slide, store in stores.items()
        if isinstance(store, ExtractedStore) and not find_focus(feature_set, slide, store)
    }


def measure_focus(job: Job, steps: Sequence[FocusStep]) -> dict[str, str]:
    """Have the workers read these slides for their focus, and return why that failed, by slide."""
    if not steps:
        return {}
    say(f"Measuring the focus of {len(steps)} slides. Nothing is encoded again.")
    failures = {}
    with ProgressDisplay("Focus", len(steps)) as display:
        for task, outcome in job.engines.share([FocusTask(step) for step in steps], display.event):
            failure = f"its worker {outcome.cause}" if isinstance(outcome, Crash) else outcome
            if failure:
                failures[task.step.slide] = f"its focus could not be measured: {failure}"
            display.finish(task.step.slide, f"failed: {failure}" if failure else "measured", failed=bool(failure))
    return failures
