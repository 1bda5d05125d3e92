"""The records of a slide's results: its tissue, its tiles and its feature stores.

A slide has two hashes. Its `fingerprint` covers its bytes, and its `source` also the resolution that a manifest gives.
"""

from typing import Any, Literal

from wsi_pipeline.runner.records import Fields, Json, Record, Sealed
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.evaluate.confidence.tiling import Tiling
from wsi_pipeline.stages.extract.store import Layout, is_intact
from wsi_pipeline.stages.patterns.classifier import TileClassifier

MaskKind = Literal["include", "exclude", "review", "blurred", "patterns"]
"""A reason to leave tiles out. A bag keeps the tiles that all of its masks keep."""


class SlideResult(Fields):
    """What every result says of the slide that it was made from."""

    source: str
    fingerprint: str
    fallback_mpp: float | None = None  # set only where the fallback was used
    warnings: list[str] = []


class Scan(SlideResult):
    """What opening the slide's file showed. Sizes are in level-0 pixels, and `bounds` is x, y, width and height."""

    slide_mpp: float
    size: tuple[int, int]
    bounds: tuple[int, int, int, int]
    reader: str

    def inherited(self, more_warnings: list[str]) -> Json:
        """Return the fields that the next stage's record takes over."""
        return self.model_dump(include=set(Scan.model_fields)) | {"warnings": self.warnings + more_warnings}


class Tissue(Sealed, Scan):
    """A slide's outlines. No region changes them."""

    stored_as = "tissue"

    empty: str | None  # why there is no tissue, if so
    preview_extent: tuple[float, float, float, float]
    tissue_mm2: float
    artefact_fraction: float


class Tiles(Sealed, Scan):
    """The tiles of a slide that its regions keep. `footprint` is a tile's side in level-0 pixels."""

    stored_as = "tiles"

    empty: str | None  # why there are no tiles, if so
    tiles: int
    footprint: int
    regions: dict[MaskKind, str] = {}  # a hash of each region file that chose among them


class Extraction(Fields):
    """What two feature vectors of ours must share to mean the same thing to a model."""

    extractor: str
    weights_sha256: str
    tile_size: int
    mpp: float
    read: str
    precision: Literal["int8"] | None = None
    stain: str | None = None
    colour: str | None = None
    sha256_without_imports: str | None = None  # set for a user's encoder that imports other files of theirs

    def without_imports(self) -> "Extraction":
        """Return the identity under which stores and models that record no imports know this encoder."""
        sha256 = self.sha256_without_imports or self.weights_sha256
        return self.model_copy(update={"weights_sha256": sha256, "sha256_without_imports": None})


class Import(Fields):
    """What another tool's files say of the meaning of their features."""

    imported_from: str
    encoder: str
    tile_size: int | None
    mpp: float | None
    width: int


Identity = Extraction | Import


class TileRule(Fields):
    """A way to choose tiles that holds for any slide, so that a model can apply it to new ones.

    Attributes:
        kind: Blurred tiles or patterns are left out. A selection stands for the regions of --include or --exclude.
        classifier: Tells the patterns apart, or finds the selection. It is None if it was learnt from other
            features, or from slides that have since been forgotten.
        patterns: The numbers of the patterns that are left out, counted from 1.
        name: The selection's.
    """

    kind: MaskKind
    classifier: TileClassifier | None = None
    patterns: list[int] = []
    name: str = ""

    @property
    def is_selection(self) -> bool:
        return self.kind in ("include", "exclude")

    @property
    def key(self) -> str:
        return digest(self.model_dump(mode="json"))

    def describe(self) -> str:
        """Say what it does to a slide's tiles, to follow "It"."""
        if self.kind == "blurred":
            return "leaves out blurred tiles"
        if self.kind == "patterns":
            return f"leaves out the tiles of pattern {', '.join(map(str, self.patterns))}"
        return f"{'keeps only' if self.kind == 'include' else 'leaves out'} the tiles selected as {self.name}"


class ClassifierRecord(Record):
    """What `explore` or `select` learnt, and from which kind of features. `name` and `key` are those of its run."""

    name: str
    key: str
    identity: Identity
    classifier: TileClassifier


class Features(Fields):
    """The features that a model was trained or used on."""

    name: str  # of the feature set
    identity: Identity
    settings: dict[str, Json]
    width: int
    tiling: Tiling = Tiling()
    tissue_finder: int | None = None  # its version; imported features have none
    masks: list[MaskKind] = []  # the kinds of mask that chose the tiles
    rules: list[TileRule] = []  # those of the masks that can be made for new slides too

    @property
    def rule_keys(self) -> list[str]:
        return [rule.key for rule in self.rules]


class Store(Sealed, SlideResult):
    """The attributes of a Zarr group that holds one slide's features."""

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
    def overlap(self) -> float:
        """The --tile-overlap that it was made with."""
        return self.settings.get("tile", {}).get("overlap", 0)

    @property
    def stamp(self) -> str:
        """A key that tells this store from any other of its slide in its set."""
        return digest(self.source, self.fallback_mpp, self.tiles, self._which_tiles())

    def _which_tiles(self) -> object:
        """Return whatever else decides which tiles it holds."""
        return None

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


class ExtractedStore(Store):
    """A store that wsi-pipeline encoded.

    Attributes:
        version: That of the extraction stage.
        tissue_finder: The version of the finder that chose its tiles.
        tissue_key: The folder of its outlines.
        damaged_coords: The tiles that touch corrupt data, and so have no row.
        only_inside: If only some of the tissue was encoded, the hashes of the --include files whose tiles it holds.
        cut_by: The kinds of region whose tiles it lacks for good, since they were cut from its outlines.
        precision: The number types that its rows were computed in: several if they came from several jobs.
    """

    identity: Extraction
    version: int = 1
    tissue_finder: int
    feature_set: str
    tissue_key: str
    size: tuple[int, int]
    bounds: tuple[int, int, int, int]
    reader: str
    damaged_coords: list[list[int]]
    only_inside: list[str] = []
    cut_by: list[MaskKind] = []
    preprocessing: Json
    reading: Json
    precision: list[str]

    def covers(self, include: str | None) -> bool:
        """Tell whether it is known to hold the tiles inside the --include file of this hash. None asks for all."""
        return not self.only_inside or include in self.only_inside

    def _which_tiles(self) -> object:
        return [*self.damaged_coords, *self.only_inside]

    def _wrap(self, data: Json) -> Json:
        # Users' scripts find `extractor` and the like among the group's own attributes.
        return super()._wrap(data["identity"] | data)


class Foreign(Fields):
    """What is kept of another tool's file, so that it can be written again."""

    encoder: str | None
    source: str
    extra: Json


class ImportedStore(Store):
    """A store of another tool's features."""

    identity: Import
    foreign: Foreign

    @property
    def in_slide_pixels(self) -> bool:
        """STAMP's coordinates, imported without a resolution, give the tiles' layout but not their place."""
        return self.foreign.source != "stamp" or self.slide_mpp is not None


class Progress(Record):
    """How far an unfinished store is: its first `done` tiles are written or `damaged`."""

    source: str
    fallback_mpp: float | None
    grid: str  # a hash of all of its coordinates
    total: int
    done: int
    damaged: list[int]
    precisions: list[str]
    tiles_per_second: float
