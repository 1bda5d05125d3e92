"""Reading bags. A bag is a slide's store and a mask of its tiles.

A bag's *stamp* names both, as in `3fa9c1d07b2e/17.8.275`: the store's own stamp, then the mask as the lengths of its
runs of rows, kept and left out by turns. A bag of all rows has the store's stamp alone. Runs record their bags' stamps,
and keys cover them, so a run can always read the very tiles that it used.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from wsi_pipeline.features.places import all_store_places
from wsi_pipeline.features.records import Store
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.stored import Damaged, Stored
from wsi_pipeline.stages.aggregate.bags import Bag, Bags, join_slides
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.extract.store import COORDS, SlideFeatures

REMEMBERED_MEANS = 50_000

Mask = NDArray[np.bool_]
"""True for each tile that is kept."""


@dataclass(frozen=True)
class BagSource:
    """The bags of a feature set that have these stamps, by slide. No other bag is ever read in their place."""

    folder: OutputFolder
    feature_set: str
    stamps: Mapping[str, str]

    def store(self, slide: str) -> Stored[Store]:
        """Return the slide's whole store, which may hold tiles that its bag leaves out."""
        places = all_store_places(self.folder.feature_set(self.feature_set), slide)
        for place in places:
            stored = place.open(Store)
            if stored and stored.record.stamp == store_stamp(self.stamps[slide]):
                return stored
        raise Damaged(
            f"{places[0].root} is gone, or is no longer the one that this run used. Run the model on it again."
        )

    def mask(self, slide: str) -> Mask:
        """Return True for each row of the slide's store that is in its bag."""
        _, _, runs = self.stamps[slide].partition("/")
        return unpack_mask(runs) if runs else np.ones(self.store(slide).record.tiles, bool)

    def tiles(self, slide: str) -> int:
        """Return the number of tiles in the slide's bag."""
        return int(self.mask(slide).sum())

    def coords(self, slide: str) -> np.ndarray | None:
        """Return the corners of the tiles in the slide's bag, if they are known. No features are read."""
        coords = load_coords(self.store(slide))
        return None if coords is None else coords[self.mask(slide)]

    def load(self, slide: str) -> SlideFeatures:
        """Return the slide's bag."""
        store = self.store(slide)
        whole = load_features(store)
        if self.stamps[slide] == store.record.stamp:
            return whole
        mask = self.mask(slide)
        coords = None if whole.coords is None else whole.coords[mask]
        return SlideFeatures(whole.features[mask], coords, whole.footprint)

    def slides(self, sample: Sample) -> dict[str, SlideFeatures]:
        """Return the bag of each of a sample's slides."""
        return {slide: self.load(slide) for slide in sample.slides}

    def bags(self, samples: Sequence[Sample], budget: float) -> Bags:
        """Return each sample's slides as one bag, read when it is needed. Up to `budget` bytes stay in memory."""

        def load(index: int) -> Bag:
            return join_slides(list(self.slides(samples[index]).values()))

        return Bags(load, budget)

    def means(self, samples: Sequence[Sample]) -> Bags:
        """Return each sample as a bag of one row, its mean. A process averages it once, for all folds and targets."""

        def load(index: int) -> Bag:
            stamps = tuple((slide, self.stamps[slide]) for slide in samples[index].slides)
            return _mean_bag(self.folder, self.feature_set, stamps)

        return Bags(load)


@lru_cache(maxsize=REMEMBERED_MEANS)
def _mean_bag(folder: OutputFolder, feature_set: str, stamps: tuple[tuple[str, str], ...]) -> Bag:
    source = BagSource(folder, feature_set, dict(stamps))
    features = np.concatenate([source.load(slide).features for slide, _ in stamps])
    return Bag(features.mean(0, dtype=np.float32, keepdims=True))


def load_features(store: Stored[Store]) -> SlideFeatures:
    """Read all rows of a store."""
    return store.record.layout.decode(store.read, store.record.footprint)


def load_coords(store: Stored[Store]) -> np.ndarray | None:
    """Read the coordinates of all rows of a store, without its features."""
    if not store.record.has_coords:
        return None
    return np.frombuffer(store.read(COORDS), "<i8", 2 * store.record.tiles).reshape(-1, 2)


def bag_stamp(store: Store, mask: Mask | None) -> str:
    if mask is None or mask.all():
        return store.stamp
    return f"{store.stamp}/{pack_mask(mask)}"


def store_stamp(stamp: str) -> str:
    """Return the part of a bag's stamp that names its store."""
    return stamp.partition("/")[0]


def pack_mask(mask: Mask) -> str:
    """Write a mask as the lengths of its runs. The first is of kept rows, and so may be 0."""
    changes = np.flatnonzero(np.diff(mask, prepend=True))
    lengths = np.diff([0, *changes, len(mask)])
    return ".".join(map(str, lengths))


def unpack_mask(runs: str) -> Mask:
    lengths = [int(length) for length in runs.split(".")]
    is_kept = np.arange(len(lengths)) % 2 == 0
    return np.repeat(is_kept, lengths)
