"""The stored focus of a slide's tiles, and what to warn of when a slide is mostly blurred, or is a scrap.

Focus is a result of its own, in the `focus` folder of a feature set. So a store that lacks it never changes to get it.
"""

from pathlib import Path

import numpy as np

from wsi_pipeline.features.bags import Mask
from wsi_pipeline.features.places import slide_place
from wsi_pipeline.features.records import ExtractedStore, Store
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Sealed
from wsi_pipeline.runner.stored import Place, Stored
from wsi_pipeline.stages.common.errors import SlideError

FOCUS_FOLDER = "focus"
FOCUS_VERSION = 1  # Raise it with any change to the measure or to its limit.
LEAST_FOCUS = 0.5  # of a sharp tile
MOSTLY = 0.5  # of a slide's tiles
SCRAP_TILES = 4
SCRAP_MM2 = 0.15

MOSTLY_BLURRED = "most of its tiles are out of focus. Scan it again, or leave those tiles out with --drop-blurred."
SCRAP = "it is only a scrap of tissue, on which no result can be trusted. Check its preview."


class Focus(Sealed):
    """The record of a file that has x, y and the focus for each row of a store.

    Attributes:
        stamp: That of the store.
        pixels: A key of the slide's bytes and of how its tiles were read. Results that share it can lend tiles.
        blurred_share: The share of the tiles that are out of focus.
    """

    stored_as = "focus"

    version: int
    stamp: str
    pixels: str
    blurred_share: float

    def is_of(self, store: Store) -> bool:
        return self.stamp == store.stamp and self.version == FOCUS_VERSION


def focus_place(feature_set: Path, slide: str) -> Place:
    return slide_place(feature_set / FOCUS_FOLDER, slide)


def find_focus(feature_set: Path, slide: str, store: Store) -> Stored[Focus] | None:
    """Return the focus of this very store, if it has been measured."""
    stored = focus_place(feature_set, slide).open(Focus) if isinstance(store, ExtractedStore) else None
    return stored if stored and stored.record.is_of(store) and stored.is_sound() else None


def focus_values(stored: Stored[Focus]) -> np.ndarray:
    """Return the focus of each row of the store."""
    return stored.array(".npy")[:, 2]


def is_blurred(focus: np.ndarray) -> Mask:
    return focus < LEAST_FOCUS


def sharp_tiles(folder: OutputFolder, feature_set: str, slide: str, store: Stored[Store]) -> Mask:
    """Return True for each row of a store whose tile is in focus."""
    if not isinstance(store.record, ExtractedStore):
        raise SlideError("its features were imported, so its focus is unknown. Leave out --drop-blurred.")
    stored = find_focus(folder.feature_set(feature_set), slide, store.record)
    if not stored:
        raise SlideError("its focus has not been measured. `wsi-pipeline qc` does that, and encodes nothing again.")
    return ~is_blurred(focus_values(stored))


def tiled_mm2(store: Store) -> float | None:
    """Return the area that a store's tiles cover, if their size is known."""
    if not store.footprint or not store.slide_mpp:
        return None
    step = store.footprint * (1 - store.overlap)
    return store.tiles * (step * store.slide_mpp / 1000) ** 2


def is_scrap(store: Store) -> bool:
    """Tell whether a slide has next to no tissue. An imported bag, or a store of some regions, may be only part."""
    if not isinstance(store, ExtractedStore) or store.only_inside:
        return False
    return store.tiles <= SCRAP_TILES or (tiled_mm2(store) or 0) < SCRAP_MM2


def quality_warnings(feature_set: Path, slide: str, store: Store) -> list[str]:
    """Return the reasons to doubt a slide that its own results show."""
    warnings = []
    focus = find_focus(feature_set, slide, store)
    if focus and focus.record.blurred_share > MOSTLY:
        warnings.append(MOSTLY_BLURRED)
    if is_scrap(store):
        warnings.append(SCRAP)
    return warnings
