"""`open_features`: a stored set's bags, for a notebook or a training loop of one's own."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, SupportsIndex

import numpy as np

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.features.feature_set import open_set
from wsi_pipeline.features.linked_sets import require_features
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.config import PathLike, load_settings


class StoredBag(NamedTuple):
    """Float32 features [tiles, width]. Top-left corners [tiles, 2] and a tile's side are level-0 pixels, if known."""

    features: np.ndarray
    coords: np.ndarray | None
    footprint: int | None


class StoredBags(Mapping[str, StoredBag]):
    """Bags by slide id, each read when it is asked for. A number is a place in `ids`, which makes it a Dataset."""

    def __init__(self, source: BagSource) -> None:
        self._source = source
        self.name = source.feature_set
        self.ids = list(source.stamps)

    def __getitem__(self, key: str | SupportsIndex) -> StoredBag:
        slide = key if isinstance(key, str) else self.ids[key]
        if slide not in self:
            raise KeyError(slide)
        bag = self._source.load(slide)
        return StoredBag(bag.features.astype(np.float32, copy=False), bag.coords, bag.footprint)

    def __contains__(self, key: object) -> bool:
        return key in self._source.stamps

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<{len(self)} bags of {self.name}>"


def open_features(
    out: PathLike = "wsi-out",
    features: PathLike | None = None,
    *,
    include: PathLike | None = None,
    exclude: PathLike | None = None,
    include_classes: str | Sequence[str] | None = None,
    exclude_classes: str | Sequence[str] | None = None,
    drop_blurred: bool | None = None,
    drop_patterns: str | Sequence[int] | None = None,
    patterns_from: PathLike | None = None,
) -> StoredBags:
    """Open an output folder's features, as the bags that `train` would use.

    Args:
        out: The output folder.
        features: The feature set, where there are several, or the path of one in another folder.
        include: A folder of region files. Only the tiles inside them are kept.
        exclude: A folder of region files. The tiles that they touch are left out.
        include_classes: The classes of region that count in `include`.
        exclude_classes: The classes of region that count in `exclude`.
        drop_blurred: Whether to leave out the tiles that are out of focus.
        drop_patterns: The patterns whose tiles are left out, as `explore` numbered them.
        patterns_from: The run of `explore` that is meant, if that is not the one called explore.
    """
    flags = {
        "out": out,
        "features": features,
        "include": include,
        "exclude": exclude,
        "include_classes": include_classes,
        "exclude_classes": exclude_classes,
        "drop_blurred": drop_blurred,
        "drop_patterns": drop_patterns,
        "patterns_from": patterns_from,
    }
    settings = load_settings([], None, flags)
    folder = OutputFolder(settings.out.absolute())
    require_features(folder, settings.features)
    return StoredBags(open_set(folder, settings).source())
