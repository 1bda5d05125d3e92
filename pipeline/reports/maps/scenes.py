"""What a heatmap is drawn on: the slide where its file is still at hand, else the stored preview."""

import io
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from wsi_pipeline.features.identity import fingerprint
from wsi_pipeline.features.places import slide_place
from wsi_pipeline.features.records import ExtractedStore, ImportedStore, Store, Tissue
from wsi_pipeline.features.sources import find_slides
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.stored import Stored
from wsi_pipeline.stages.common.errors import PipelineError
from wsi_pipeline.stages.explain.attending import SlideAttention
from wsi_pipeline.stages.explain.heatmap import Backdrop, TileMap
from wsi_pipeline.stages.explain.pixels import read_backdrop, read_top_tiles
from wsi_pipeline.stages.extract.store import COORDS
from wsi_pipeline.stages.slides.find.finding import SlideFile
from wsi_pipeline.stages.slides.remote.location import Location

USUAL_MPP = 0.5
Where = SlideFile | str | None
"""A slide that the user has just named, or the roster's note of one."""


def slide_at(location: Where, expected: str | None) -> Location | None:
    """Return what a reader opens, if a slide is there and has the `expected` fingerprint. None takes any."""
    with suppress(OSError, PipelineError):
        slide = find_slides([location])[0] if isinstance(location, str) else location
        if slide and (expected is None or fingerprint(slide)[1] == expected):
            return slide.path
    return None


def stored_coords(store: Stored[Store]) -> np.ndarray | None:
    """Read a store's coordinates without its features."""
    if not store.record.has_coords:
        return None
    return np.frombuffer(store.read(COORDS), "<i8", 2 * store.record.tiles).reshape(-1, 2)


@dataclass(frozen=True)
class Scene:
    """`last_seen` is where the slide's file was, if the file is wanted."""

    folder: OutputFolder
    id: str
    store: Store
    last_seen: Where = None

    @property
    def origin(self) -> tuple[int, int]:
        return self.store.bounds[:2] if isinstance(self.store, ExtractedStore) else (0, 0)

    @property
    def in_slide_pixels(self) -> bool:
        """STAMP's coordinates, imported without a resolution, give the tiles' layout but not their place."""
        from_stamp = isinstance(self.store, ImportedStore) and self.store.foreign.source == "stamp"
        return not from_stamp or self.store.slide_mpp is not None

    @property
    def fingerprint(self) -> str | None:
        """That of the slide. Imported features do not know it."""
        return self.store.fingerprint if isinstance(self.store, ExtractedStore) else None

    @cached_property
    def file(self) -> Location | None:
        """The slide's file, if it is there and is still the one that the features came from."""
        return slide_at(self.last_seen, self.fingerprint) if self.in_slide_pixels else None

    @cached_property
    def tissue(self) -> Stored[Tissue] | None:
        if not isinstance(self.store, ExtractedStore):
            return None
        found = slide_place(self.folder.root / "tissue" / self.store.tissue_key, self.id).open(Tissue)
        return found if found and found.record.fingerprint == self.fingerprint and found.is_sound(True) else None

    @cached_property
    def backdrop(self) -> Backdrop | None:
        if self.file:
            return read_backdrop(self.file, self.store.slide_mpp or USUAL_MPP)
        if tissue := self.tissue:
            return Backdrop(np.asarray(Image.open(io.BytesIO(tissue.read(".jpg")))), tissue.record.preview_extent)
        return None

    def tile_map(self, attention: SlideAttention) -> TileMap | None:
        if attention.coords is None or not attention.footprint:
            return None
        return TileMap(attention.coords, attention.footprint, attention.ranks, self.store.slide_mpp, self.backdrop)

    def top_tiles(self, attention: SlideAttention) -> Iterable[tuple[str, bytes]]:
        side = self.store.identity.tile_size or attention.footprint
        return read_top_tiles(self.file, attention, side) if self.file and side else ()
