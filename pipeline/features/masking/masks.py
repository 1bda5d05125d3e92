"""From --include, --exclude and --review to masks of tiles. Only coordinates are needed, so no slide is opened.

Each flag gives a mask of its own kind. The masks that need no file for the slide are in `tile_rules.py`.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from wsi_pipeline.features.bags import Mask, load_coords
from wsi_pipeline.features.masking.review import Review
from wsi_pipeline.features.records import ExtractedStore, Features, ImportedStore, MaskKind, Store
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.stored import Stored
from wsi_pipeline.stages.common.errors import SlideError, listing
from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.tile.settings import TileSettings

if TYPE_CHECKING:  # Shapely is loaded only by a call that has regions.
    from wsi_pipeline.stages.tile.regions.folder import RegionFolder

NO_INCLUDE_FILE = "--include has no file for it, so it is left out"
NO_TILE_LEFT = "your regions leave no tile"

RegionKeys = dict[MaskKind, str | None]
"""For each kind of region that a call asked for, a hash of a slide's file, or None if the slide has no file."""


@dataclass(frozen=True)
class Regions:
    """The folder of region files for each kind of mask that a call asks for."""

    folders: dict[MaskKind, "RegionFolder"] = field(default_factory=dict)

    @classmethod
    def open(
        cls, settings: SegmentSettings, out: OutputFolder, slides: Collection[str], more_to_come: bool = False
    ) -> Self:
        """Find the files of these slides, which must be all that are known. A misnamed file is refused.

        With `more_to_come`, as in a job for one slide, files of unknown slides get no warning.
        """
        if not settings.has_regions:
            return cls()
        from wsi_pipeline.stages.tile.regions.folder import RegionFolder

        folders: dict[MaskKind, RegionFolder] = {}
        if settings.include:
            folders["include"] = RegionFolder.open(settings.include, slides, settings.include_classes, "--include")
        if settings.exclude:
            folders["exclude"] = RegionFolder.open(settings.exclude, slides, settings.exclude_classes, "--exclude")
        for folder in {folder.path: folder for folder in folders.values()}.values():
            if folder.unused and not more_to_come:
                warn(f"These files in {folder.path} belong to no slide, and are not read: {listing(folder.unused)}")
        if settings.review:
            review = Review(out)
            review.require()
            files = {slide: review.region_file(slide) for slide in review.slides_with_regions()}
            folders["review"] = RegionFolder(review.regions_folder, classes=frozenset(), files=files, unused=[])
        return cls(folders)

    def only(self, slide: str) -> Self:
        """Return the same regions with one slide's files alone, which are quick to send to a worker."""
        folders = {}
        for kind, folder in self.folders.items():
            files = {slide: folder.files[slide]} if slide in folder.files else {}
            folders[kind] = replace(folder, files=files, unused=[])
        return type(self)(folders)

    def keys(self, slide: str) -> RegionKeys:
        return {kind: folder.key(slide) for kind, folder in self.folders.items()}

    def masks(
        self,
        slide: str,
        coords: np.ndarray,
        footprint: int,
        bounds: tuple[int, int, int, int] | None,
        min_inside: float,
    ) -> dict[MaskKind, Mask]:
        """Return a mask of the tiles for each kind of region that the slide has a file for.

        Args:
            slide: The slide's id.
            coords: The tiles' corners in level-0 pixels.
            footprint: A tile's side in level-0 pixels.
            bounds: The scanned area, which most programs count pixels from, if it is known.
            min_inside: The share of a tile that must lie inside --include regions.
        """
        masks: dict[MaskKind, Mask] = {}
        for kind, folder in self.folders.items():
            if slide not in folder.files:
                continue
            from wsi_pipeline.stages.tile.mask import region_mask

            drawn = folder.read(slide, bounds)
            if kind == "include":
                masks[kind] = region_mask(coords, footprint, include=drawn, min_inside=min_inside)
            else:
                masks[kind] = region_mask(coords, footprint, exclude=drawn)
        return masks

    def store_masks(self, slide: str, stored: Stored[Store]) -> dict[MaskKind, Mask]:
        """Return `masks` for the rows of a store."""
        if not any(slide in folder.files for folder in self.folders.values()):
            return {}
        return self.masks(slide, *placed_tiles(stored), min_inside=min_tissue_of(stored.record))


class PlacedTiles(NamedTuple):
    """A store's tiles in its slide's level-0 pixels. `bounds` is the scanned area, if that is known."""

    coords: np.ndarray
    footprint: int
    bounds: tuple[int, int, int, int] | None


def placed_tiles(stored: Stored[Store]) -> PlacedTiles:
    """Return where a store's tiles lie, or raise a SlideError if it does not say."""
    store = stored.record
    coords = load_coords(stored)
    if coords is None or not store.footprint:
        raise SlideError("its features have no tile coordinates to place regions by. Import it with them.")
    if isinstance(store, ImportedStore) and not store.in_slide_pixels:
        raise SlideError(
            "its tile coordinates are not in the slide's pixels. Import it again with --slide-mpp, "
            "and with --tile-microns if STAMP 1 made it."
        )
    return PlacedTiles(coords, store.footprint, store.bounds if isinstance(store, ExtractedStore) else None)


def min_tissue_of(features: Store | Features) -> float:
    """Return the share of a tile that had to be tissue when features were made. Imported ones get the default."""
    return float(features.settings.get("tile", {}).get("min_tissue", TileSettings().min_tissue))


def with_files(regions: RegionKeys) -> dict[MaskKind, str]:
    """Keep the kinds of region that the slide has a file for."""
    return {kind: key for kind, key in regions.items() if key}


def lacks_include_file(regions: RegionKeys) -> bool:
    return "include" in regions and regions["include"] is None


def combined(masks: Collection[Mask]) -> Mask | None:
    """Return the tiles that every mask keeps, or None if there is no mask."""
    return np.logical_and.reduce(list(masks)) if masks else None
