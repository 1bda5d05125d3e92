"""`open_features`: a stored set, for a notebook or a training loop of one's own."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, SupportsIndex

import numpy as np

from wsi_pipeline.features.feature_set import BagSource, load_features, open_set
from wsi_pipeline.features.set_choice import choose_set
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.settings.sections import Upstream


class StoredBag(NamedTuple):
    """Float32 features [tiles, width]. Top-left corners [tiles, 2] and a tile's side are level-0 pixels, if known."""

    features: np.ndarray
    coords: np.ndarray | None
    footprint: int | None


class StoredBags(Mapping[str, StoredBag]):
    """Bags by slide id, each read when it is asked for. A number is a place in `ids`, which makes it a Dataset."""

    def __init__(self, source: BagSource) -> None:
        self._source, self.name, self.ids = source, source.feature_set, list(source.stamps)

    def __getitem__(self, key: str | SupportsIndex) -> StoredBag:
        if (slide := key if isinstance(key, str) else self.ids[key]) not in self:
            raise KeyError(slide)
        bag = load_features(self._source.store(slide))
        return StoredBag(bag.features.astype(np.float32, copy=False), bag.coords, bag.footprint)

    def __contains__(self, key: object) -> bool:
        return key in self._source.stamps

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<{len(self)} bags of {self.name}>"


def open_features(out: PathLike = "wsi-out", features: str | None = None) -> StoredBags:
    """Open an output folder's features. `features` names the set where there are several."""
    (folder := OutputFolder(Path(out).expanduser().absolute())).require()
    name = choose_set(folder, features, Upstream())
    found = open_set(folder, name, named=name == features)
    return StoredBags(BagSource(folder, name, found.stamps(list(found.stores))))
