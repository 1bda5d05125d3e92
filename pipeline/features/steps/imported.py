"""Another tool's bag, as a store."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from wsi_pipeline.features.places import earlier_folder, store_place
from wsi_pipeline.features.records import Foreign, Import, ImportedStore, Store
from wsi_pipeline.runner.step import Step
from wsi_pipeline.runner.stored import Place
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.extract.interchange.bag import ForeignBag
from wsi_pipeline.stages.extract.store import StoreWriter


@dataclass(frozen=True)
class ImportStep(Step[Store]):
    """Stores one imported bag. With no `source` it stands for a file that gives no bag, and accepts no store."""

    feature_set: str
    slide: str
    source: str | None = None
    identity: Import | None = None
    kind = Store

    @property
    def place(self) -> Place:
        return store_place(self.folder.feature_set(self.feature_set), self.slide)

    @property
    def subject(self) -> tuple[str, ...]:
        return "slide", self.slide

    def accepts(self, record: Store) -> bool:
        return (record.source, record.identity) == (self.source, self.identity)

    def aside(self, other: Store | None) -> Path | None:
        earlier = earlier_folder(self.folder.feature_set(self.feature_set), self.slide)
        return earlier / other.stamp if other and not self.accepts(other) else None

    def fill(self, partial: Path, bag: ForeignBag, fingerprint: str) -> ImportedStore:
        assert self.identity and self.source
        tiles, width = bag.features.shape
        writer = StoreWriter.create(partial, tiles, width, _narrowest_exact_type(bag.features))
        writer.write(0, bag.features)
        return ImportedStore(
            **asdict(writer.finish(tiles, bag.coords)),
            identity=self.identity,
            source=self.source,
            fingerprint=fingerprint,
            footprint=bag.footprint,
            slide_mpp=bag.slide_mpp,
            warnings=list(bag.warnings),
            foreign=Foreign(encoder=bag.encoder, source=bag.source, extra=bag.extra),
        )


def _narrowest_exact_type(features: np.ndarray) -> str:
    """Return the smallest type that holds every value: another tool's features are never rounded."""
    for dtype in ("float16", "float32"):
        with np.errstate(over="ignore"):
            if np.array_equal(features.astype(dtype, copy=False), features):
                return dtype
    return "float64"


def bag_keys(bag: ForeignBag) -> tuple[str, str]:
    """Return a bag's fingerprint, and its source, which also covers its geometry."""
    arrays = [bag.features] if bag.coords is None else [bag.features, bag.coords]
    content = digest([hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for array in arrays])
    return content, digest(content, bag.footprint, bag.slide_mpp)
