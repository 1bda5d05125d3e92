"""One slide's stored results, however far it has come and wherever its features came from."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from wsi_pipeline.features.bags import Mask, load_coords, load_features
from wsi_pipeline.features.focus import quality_warnings
from wsi_pipeline.features.records import ExtractedStore, Store, Tissue
from wsi_pipeline.features.steps.slide_state import SlideState, SlideSteps
from wsi_pipeline.reports.maps.slide_pictures import in_slide_pixels, tissue_behind
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.step import find
from wsi_pipeline.runner.stored import Stored
from wsi_pipeline.stages.aggregate.grid import grid_step
from wsi_pipeline.stages.common.digests import digest


class TileGrid(NamedTuple):
    """Tiles' top-left corners [tiles, 2], and their side."""

    corners: np.ndarray
    side: int

    def as_json(self) -> Json:
        overlap = len(self.corners) > 1 and grid_step(self.corners, self.side) < self.side
        return {"corners": self.corners.ravel().tolist(), "side": self.side, "overlap": overlap}


@dataclass(frozen=True)
class SlideResults:
    """A slide in the viewer. It has `steps` if a job listed it, and a `given_store` if a run or an import did."""

    folder: OutputFolder
    state: SlideState
    steps: SlideSteps | None = None
    given_store: Stored[Store] | None = None
    mask: Mask | None = None  # the rows of that store that a run used

    @classmethod
    def listed(cls, steps: SlideSteps) -> Self:
        return cls(steps.folder, steps.state_with_failure(steps.keys.until), steps)

    @classmethod
    def stored(cls, folder: OutputFolder, slide: str, store: Stored[Store], mask: Mask) -> Self:
        warnings = store.record.warnings + quality_warnings(store.place.root.parent, slide, store.record)
        state = SlideState(slide, "done", int(mask.sum()), warnings=warnings)
        return cls(folder, state, given_store=store, mask=mask)

    @property
    def id(self) -> str:
        return self.state.id

    @property
    def until(self) -> str | None:
        """The stage that its job was asked to reach."""
        return self.steps.keys.until if self.steps else None

    @cached_property
    def store(self) -> Stored[Store] | None:
        if self.steps and self.steps.stores:
            return find(self.steps.stores[0])
        return self.given_store

    @cached_property
    def tissue(self) -> Stored[Tissue] | None:
        tissue = find(self.steps.tissue) if self.steps else None
        if not tissue and self.store:
            return tissue_behind(self.folder, self.id, self.store.record)
        return tissue

    @cached_property
    def scan(self) -> Tissue | ExtractedStore | None:
        """A record of what the slide's file is like. Imported features have none."""
        if self.given_store:
            record = self.given_store.record
            return record if isinstance(record, ExtractedStore) else None
        return self.tissue.record if self.tissue else None

    @property
    def origin(self) -> tuple[int, int]:
        """The level-0 point from which the coordinates in its GeoJSON files count."""
        return self.scan.bounds[:2] if self.scan else (0, 0)

    @property
    def is_in_slide_pixels(self) -> bool:
        return not self.store or in_slide_pixels(self.store.record)

    @property
    def mpp(self) -> float | None:
        if self.scan:
            return self.scan.slide_mpp
        return self.store.record.slide_mpp if self.store else None

    @property
    def takes_regions(self) -> bool:
        """Whether a region that is drawn on it can be laid over its tiles."""
        return bool(self.scan or (self.all_tiles and self.is_in_slide_pixels))

    @property
    def version(self) -> str | None:
        """Goes into its pictures' addresses, so that a browser never shows another slide's from its cache."""
        return digest(self.tissue.record.fingerprint, self.tissue.record.files) if self.tissue else None

    @cached_property
    def all_tiles(self) -> TileGrid | None:
        """Every tile that was laid on the slide, if their positions are known."""
        if self.store:
            corners = load_coords(self.store)
            side = self.store.record.footprint
            return TileGrid(corners, side) if corners is not None and side else None
        tiles = find(self.steps.tiles) if self.steps else None
        return TileGrid(tiles.array(".npy"), tiles.record.footprint) if tiles else None

    @property
    def tile_count(self) -> int:
        """The number of tiles in its bag."""
        if self.mask is not None:
            return int(self.mask.sum())
        return self.store.record.tiles if self.store else 0

    def load_features(self) -> np.ndarray:
        """Return the features of its bag's tiles. It must have a store."""
        assert self.store
        features = load_features(self.store).features
        return features if self.mask is None else features[self.mask]

    @property
    def tiles(self) -> TileGrid | None:
        """The tiles of its bag, which are the ones that a model saw. The page knows a tile by its place among these."""
        if self.all_tiles and self.mask is not None:
            return self.all_tiles._replace(corners=self.all_tiles.corners[self.mask])
        return self.all_tiles
