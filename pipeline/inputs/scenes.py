"""What a heatmap is drawn on: the slide where its file is still at hand, else the stored preview."""

import io
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from wsi_pipeline.inputs.identity import fingerprint
from wsi_pipeline.inputs.places import slide_place
from wsi_pipeline.inputs.sources import find_slides
from wsi_pipeline.records.slides import ExtractedStore, ImportedStore, Store, Tissue
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.errors import PipelineError
from wsi_pipeline.stages.explain.attending import SlideAttention
from wsi_pipeline.stages.explain.heatmap import Backdrop, TileMap
from wsi_pipeline.stages.explain.pixels import read_backdrop, read_top_tiles


@dataclass(frozen=True)
class Scene:
    """`last_seen` is where the slide's file was, if the file is wanted."""

    folder: OutputFolder
    id: str
    store: Store
    last_seen: str | None = None

    @property
    def origin(self) -> tuple[int, int]:
        return self.store.bounds[:2] if isinstance(self.store, ExtractedStore) else (0, 0)

    @property
    def in_slide_pixels(self) -> bool:
        """STAMP's coordinates, imported without a resolution, give the tiles' layout but not their place."""
        return not (isinstance(self.store, ImportedStore) and "microns_per_unit" in self.store.foreign.extra)

    @cached_property
    def file(self) -> Path | None:
        """The slide's file, if it is there and is still the one that the features came from."""
        with suppress(OSError, PipelineError):
            if self.last_seen and fingerprint(slide := find_slides([self.last_seen])[0])[1] == self.store.fingerprint:
                return slide.path
        return None

    @cached_property
    def backdrop(self) -> Backdrop | None:
        if not isinstance(self.store, ExtractedStore) or not (mpp := self.store.slide_mpp):
            return None
        if self.file:
            return read_backdrop(self.file, mpp)
        tissue = slide_place(self.folder.root / "tissue" / self.store.tissue_key, self.id).open(Tissue)
        if tissue and tissue.record.fingerprint == self.store.fingerprint and tissue.is_sound(thorough=True):
            return Backdrop(np.asarray(Image.open(io.BytesIO(tissue.read(".jpg")))), tissue.record.preview_extent)
        return None

    def tile_map(self, attention: SlideAttention) -> TileMap | None:
        if attention.coords is None or not attention.footprint:
            return None
        return TileMap(attention.coords, attention.footprint, attention.ranks, self.store.slide_mpp, self.backdrop)

    def top_tiles(self, attention: SlideAttention) -> Iterable[tuple[str, bytes]]:
        side = self.store.identity.tile_size
        return read_top_tiles(self.file, attention, side) if self.file and side else ()
