"""Samples' bags, read from their stores."""

from collections.abc import Mapping, Sequence

from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.stages.aggregate.bags import Bag, Bags, join_slides
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.extract.store import DamagedStore, SlideFeatures
from wsi_pipeline.stores import load_features, store_attributes
from wsi_pipeline.training.feature_sets import stamp


def load_slide(folder: OutputFolder, feature_set: str, slide: str, expected_stamp: str) -> SlideFeatures:
    store = folder.store(feature_set, slide)
    features = load_features(store) if store.exists() else None
    if features is None or stamp(store_attributes(store) or {}) != expected_stamp:
        raise DamagedStore(f"{store} is gone, or is no longer the one that this run used. Run the model on it again.")
    return features


def open_bags(
    folder: OutputFolder, feature_set: str, stamps: Mapping[str, str], samples: Sequence[Sample], budget: float
) -> Bags:
    def load(index: int) -> Bag:
        return join_slides([load_slide(folder, feature_set, slide, stamps[slide]) for slide in samples[index].slides])

    return Bags(load, budget)
