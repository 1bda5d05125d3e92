"""One slide's results, however far it has come and wherever its features came from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from wsi_pipeline.features.records import ExtractedStore, Store, Tissue
from wsi_pipeline.features.steps.slide_state import SlideState, SlideSteps
from wsi_pipeline.reports.maps.scenes import Scene, stored_coords
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import digest
from wsi_pipeline.runner.step import find
from wsi_pipeline.runner.stored import Stored


@dataclass(frozen=True)
class SlideResults:
    """It has `steps` if a job's plan leads to it, and a `given_store` if a run or an import does."""

    folder: OutputFolder
    state: SlideState
    steps: SlideSteps | None = None
    given_store: Stored[Store] | None = None

    @classmethod
    def planned(cls, steps: SlideSteps) -> Self:
        return cls(steps.folder, steps.state_with_failure(steps.plan.until), steps)

    @classmethod
    def stored(cls, folder: OutputFolder, slide: str, store: Stored[Store]) -> Self:
        return cls(folder, SlideState(slide, "done", store.record.tiles, warnings=store.record.warnings), None, store)

    @property
    def id(self) -> str:
        return self.state.id

    @cached_property
    def store(self) -> Stored[Store] | None:
        return self.given_store or (find(self.steps.stores[0]) if self.steps and self.steps.stores else None)

    @cached_property
    def scene(self) -> Scene | None:
        return Scene(self.folder, self.id, self.store.record) if self.store else None

    @cached_property
    def tissue(self) -> Stored[Tissue] | None:
        return (self.steps and find(self.steps.tissue)) or (self.scene.tissue if self.scene else None)

    @cached_property
    def scan(self) -> Tissue | ExtractedStore | None:
        """What is known of the slide's file. Imported features know nothing."""
        if self.given_store:
            return record if isinstance(record := self.given_store.record, ExtractedStore) else None
        return self.tissue.record if self.tissue else None

    @property
    def version(self) -> str | None:
        """Goes into its pictures' addresses, so that a browser never shows another slide's from its cache."""
        if not self.scan:
            return None
        return digest(self.scan.source, self.steps.plan.tissue_key if self.steps else self.scan.tissue_key)  # type: ignore[union-attr]

    @cached_property
    def grid(self) -> tuple[np.ndarray, int] | None:
        """The tiles' corners and their side. Those of a store are the ones that a model saw."""
        if self.store:
            coords, side = stored_coords(self.store), self.store.record.footprint
            return (coords, side) if coords is not None and side else None
        if self.steps and (tiles := find(self.steps.tiles)):
            return tiles.array(".npy"), tiles.record.footprint
        return None
