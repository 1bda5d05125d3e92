"""The records of a slide's results: its tissue, its tiles and its feature stores."""

from typing import Any, Literal

from wsi_pipeline.runner.records import Fields, Json, Record, Sealed, digest
from wsi_pipeline.stages.evaluate.confidence.tiling import Tiling
from wsi_pipeline.stages.extract.store import Layout, is_intact


class OfASlide(Fields):
    """`fingerprint` covers the slide's bytes, and `source` also its own regions and resolution.

    `fallback_mpp` is set only where the fallback was used.
    """

    source: str
    fingerprint: str
    fallback_mpp: float | None = None
    warnings: list[str] = []


class Scan(OfASlide):
    slide_mpp: float
    size: tuple[int, int]
    bounds: tuple[int, int, int, int]
    reader: str

    def scan(self) -> Json:
        """Return what a later stage's record inherits."""
        return self.model_dump(include=set(Scan.model_fields))


class _Outlined(Sealed, Scan):
    empty: str | None  # why there is no tissue, if so


class Tissue(_Outlined):
    stored_as = "tissue"

    preview_extent: tuple[float, float, float, float]
    tissue_mm2: float
    artefact_fraction: float


class Tiles(_Outlined):
    stored_as = "tiles"

    tiles: int
    footprint: int


class Extraction(Fields):
    """What two feature vectors of ours must share to mean the same thing to a model."""

    extractor: str
    weights_sha256: str
    tile_size: int
    mpp: float
    read: str
    precision: Literal["int8"] | None = None
    stain: str | None = None


class Import(Fields):
    """As much of that as another tool's files say."""

    imported_from: str
    encoder: str
    tile_size: int | None
    mpp: float | None
    width: int


Identity = Extraction | Import


class Features(Fields):
    """The feature set that a model was trained or used on."""

    name: str
    identity: Identity
    settings: dict[str, Json]
    width: int
    tiling: Tiling = Tiling()


class Store(Sealed, OfASlide):
    """The attributes of a Zarr group. `settings` are as they were in the release that made it."""

    stored_as = "store"

    identity: Identity
    settings: dict[str, Json] = {}
    tiles: int
    width: int
    dtype: str
    has_coords: bool
    footprint: int | None
    slide_mpp: float | None

    @property
    def layout(self) -> Layout:
        return Layout(self.tiles, self.width, self.dtype, self.has_coords)

    @property
    def stamp(self) -> str:
        """A key that changes whenever the slide's bag does."""
        return digest(self.source, self.fallback_mpp, self.tiles, getattr(self, "damaged_coords", None))

    def vouches_for(self, name: str, content: bytes) -> bool:
        """A file that is listed with no checksum is checked by its own CRC."""
        _, listed = self.files[name]
        return super().vouches_for(name, content) and (listed is not None or is_intact(name, content))

    @classmethod
    def _kind_of(cls, data: Json) -> Any:
        return ImportedStore if "foreign" in data else ExtractedStore

    @classmethod
    def _unwrap(cls, document: Json) -> Json:
        return document["attributes"]

    def _wrap(self, data: Json) -> Json:
        return {"attributes": data, "zarr_format": 3, "node_type": "group"}


class Encoding(Fields):
    """How a store's rows were computed. `precision` lists several if they came from several jobs."""

    preprocessing: Json
    reading: Json
    precision: list[str]


class ExtractedStore(Store, Encoding):
    identity: Extraction
    version: int = 1
    feature_set: str
    tissue_key: str
    size: tuple[int, int]
    bounds: tuple[int, int, int, int]
    reader: str
    damaged_coords: list[list[int]]

    def _wrap(self, data: Json) -> Json:
        return super()._wrap(data["identity"] | data)  # Scripts look for `extractor` and the like at the top.


class Foreign(Fields):
    encoder: str | None
    source: str
    extra: Json


class ImportedStore(Store):
    identity: Import
    foreign: Foreign


class Progress(Record):
    """Vouches for the rows of an unfinished store. `grid` is a hash of all of its coordinates."""

    source: str
    fallback_mpp: float | None
    grid: str
    total: int
    done: int
    damaged: list[int]
    precisions: list[str]
    tiles_per_second: float
