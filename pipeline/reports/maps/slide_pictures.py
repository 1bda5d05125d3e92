"""The pictures behind a slide's features: from the slide's file where that is still at hand, else its preview."""

import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.features.identity import fingerprint
from wsi_pipeline.features.places import slide_place
from wsi_pipeline.features.records import ExtractedStore, ImportedStore, Store, Tissue
from wsi_pipeline.features.sources import find_slides
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.stored import Stored
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.stages.common.errors import PipelineError
from wsi_pipeline.stages.explain.attention import SlideAttention
from wsi_pipeline.stages.explain.pixels import Backdrop, read_backdrop, read_tile_pictures, read_top_tiles
from wsi_pipeline.stages.slides.find.finding import SlideFile
from wsi_pipeline.stages.slides.remote.location import Location

if TYPE_CHECKING:
    from wsi_pipeline.stages.explain.heatmap import TileMap

USUAL_MPP = 0.5
SMALL_TILE = 256  # pixels


class SlideFinder:
    """Finds slides' files: where a job last saw them, or in `slide_folder`, which is the command's `--slides`."""

    def __init__(self, slide_folder: PathLike | None) -> None:
        self._given = {slide.id: slide for slide in find_slides([slide_folder])} if slide_folder else {}

    def find(self, slide: str, expected: str | None, last_seen: Mapping[str, str]) -> Location | None:
        """Return a slide's file, if it is at hand and is still the one that the results came from.

        Args:
            slide: The slide's id.
            expected: Its fingerprint. Imported features have none, and go by the name alone.
            last_seen: The path at which a job last read each fingerprint.
        """
        named = self._given.get(slide)
        if not expected:
            return named.path if named else None
        for candidate in (named, _slide_at(last_seen.get(expected))):
            if candidate and _fingerprint_of(candidate) == expected:
                return candidate.path
        renamed = self._given_by_content.get(expected)
        return renamed.path if renamed and _fingerprint_of(renamed) == expected else None

    def pictures(self, bags: BagSource, slide: str, last_seen: Mapping[str, str]) -> "SlidePictures":
        """Return what a run's slide is drawn on."""
        store = bags.store(slide).record
        expected = store.fingerprint if isinstance(store, ExtractedStore) else None
        file = self.find(slide, expected, last_seen) if in_slide_pixels(store) else None
        return SlidePictures(bags.folder, slide, store, file)

    @cached_property
    def _given_by_content(self) -> dict[str | None, SlideFile]:
        return {_fingerprint_of(slide): slide for slide in self._given.values()}


def _slide_at(path: str | None) -> SlideFile | None:
    with suppress(OSError, PipelineError):
        return find_slides([path])[0] if path else None
    return None


def _fingerprint_of(slide: SlideFile) -> str | None:
    with suppress(OSError, PipelineError):
        return fingerprint(slide)[1]
    return None


def origin_of(store: Store) -> tuple[int, int]:
    """Return the corner of the slide's scanned area, from which QuPath counts. Imported features do not know it."""
    return store.bounds[:2] if isinstance(store, ExtractedStore) else (0, 0)


def in_slide_pixels(store: Store) -> bool:
    """Tell whether a store's coordinates give the tiles' place on the slide, and not only their layout."""
    return not isinstance(store, ImportedStore) or store.in_slide_pixels


def tissue_behind(folder: OutputFolder, slide: str, store: Store) -> Stored[Tissue] | None:
    """Return the outlines and preview that a store's tiles came from, if they are still there."""
    if not isinstance(store, ExtractedStore):
        return None
    tissue = slide_place(folder.root / "tissue" / store.tissue_key, slide).open(Tissue)
    return tissue if tissue and tissue.record.fingerprint == store.fingerprint and tissue.is_sound() else None


@dataclass(frozen=True)
class SlidePictures:
    """What a slide's heatmaps are drawn on. Without its `file`, that is the stored preview, and there are no tiles."""

    folder: OutputFolder
    id: str
    store: Store
    file: Location | None = None

    @cached_property
    def backdrop(self) -> Backdrop | None:
        if self.file:
            return read_backdrop(self.file, self.store.slide_mpp or USUAL_MPP)
        tissue = tissue_behind(self.folder, self.id, self.store)
        if not tissue or not tissue.is_sound(thorough=True):
            return None
        preview = Image.open(io.BytesIO(tissue.read(".jpg")))
        return Backdrop(np.asarray(preview), tissue.record.preview_extent)

    def tile_map(self, attention: SlideAttention) -> "TileMap | None":
        """Return the attention on the backdrop, or None if the tiles have no positions."""
        from wsi_pipeline.stages.explain.heatmap import TileMap

        if attention.coords is None or not attention.footprint:
            return None
        return TileMap(attention.coords, attention.footprint, attention.ranks, self.store.slide_mpp, self.backdrop)

    def top_tiles(self, attention: SlideAttention) -> Iterable[tuple[str, bytes]]:
        """Return a file name and a JPEG for each of the most attended tiles."""
        side = self.store.identity.tile_size or attention.footprint
        return read_top_tiles(self.file, attention, side) if self.file and side else ()

    def tiles(self, corners: Sequence[Sequence[int]]) -> Sequence[bytes | None]:
        """Return a small JPEG of the tile at each corner, if the slide's file is at hand."""
        if not corners or not self.file or not self.store.footprint:
            return [None] * len(corners)
        return list(read_tile_pictures(self.file, corners, self.store.footprint, SMALL_TILE))
