"""The keys under which results are stored. Each covers its stage's settings and version, and the key before it."""

from pathlib import Path
from typing import Literal, Self

from wsi_pipeline.features.records import Extraction
from wsi_pipeline.runner.records import Fields
from wsi_pipeline.settings.sections import Upstream
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.user_code import folder_safe
from wsi_pipeline.stages.extract.encoders.catalogue import find_encoder
from wsi_pipeline.stages.extract.encoders.weights import Weights, locate_weights
from wsi_pipeline.stages.extract.settings import ExtractSettings
from wsi_pipeline.stages.segment.settings import FINDER_VERSION

# Raise a stage's version when a change to its code alters its results.
VERSIONS = {
    "segment": FINDER_VERSION,
    "tile": 1,
    "extract": 1,
    "train": 1,
    "evaluate": 4,
}

Stage = Literal["segment", "tile", "extract"]


class Keys(Fields):
    """The names of the folders that a job's results go to. Regions are in none of them.

    Attributes:
        until: The last stage that the job runs.
        tissue: Its folder under tissue/.
        tiles: Its folder under tiles/.
        feature_sets: Its folder under features/ for each encoder.
        failures: Its folder under failures/.
        fallback_mpp: Counts only for the slides that use it, so their records hold it, and no folder's name does.
    """

    until: Stage
    tissue: str
    tiles: str
    feature_sets: tuple[str, ...]
    failures: str
    fallback_mpp: float | None

    def numbered(self, number: int) -> Self:
        """Return the keys of folders beside these, such as `<key>.2`, for a cohort that must be kept apart."""
        folders = {name: f"{getattr(self, name)}.{number}" for name in ("tissue", "tiles", "failures")}
        feature_sets = tuple(f"{name}.{number}" for name in self.feature_sets)
        return self.model_copy(update=folders | {"feature_sets": feature_sets})


def make_keys(settings: Upstream, until: Stage, weights: list[Weights]) -> Keys:
    tissue = digest(VERSIONS["segment"], settings.slides.content(), settings.segment.content())
    tiles = digest(VERSIONS["tile"], tissue, settings.tile.content())
    feature_sets = []
    for encoder in weights:
        # An option that is off changes no feature, so adding one must not rename every set.
        identity = feature_identity(settings, encoder).model_dump(exclude_none=True)
        key = digest(VERSIONS["extract"], tiles, identity)
        feature_sets.append(f"{folder_safe(encoder.spec.name)}-{key}")
    return Keys(
        until=until,
        tissue=tissue,
        tiles=tiles,
        feature_sets=tuple(feature_sets),
        failures=digest(tiles, sorted(feature_sets)),
        fallback_mpp=settings.slides.fallback_mpp,
    )


def feature_identity(settings: Upstream, weights: Weights) -> Extraction:
    """Return what a model checks before it accepts the features that these settings and weights make."""
    return Extraction(
        extractor=weights.spec.name,
        weights_sha256=weights.sha256,
        sha256_without_imports=weights.sha256_without_imports,
        tile_size=settings.tile.size,
        mpp=settings.tile.mpp,
        **settings.extract.content(),
    )


def find_weights(settings: ExtractSettings, download: bool = True) -> list[Weights]:
    """Return the weights of each extractor: the file that --weights gives, or else the published ones."""
    specs = {spec.name: spec for spec in map(find_encoder, settings.extractor)}
    not_resnets = [name for name, spec in specs.items() if spec.pooling != "stage3"]
    if settings.precision == "int8" and not_resnets:
        raise UsageError(f"--precision int8 is only for resnet50 and resnet50-clam. Leave it out for {not_resnets[0]}.")
    files = _weight_files(settings.weights, list(specs))
    return [locate_weights(spec, files.get(name), download) for name, spec in specs.items()]


def _weight_files(entries: tuple[str, ...], extractors: list[str]) -> dict[str, Path]:
    """Read the values of --weights. Each is NAME=FILE, or just FILE where there is one extractor."""
    files: dict[str, Path] = {}
    for entry in entries:
        name, _, file = entry.partition("=")
        if not file or Path(entry).exists():
            if len(extractors) > 1:
                raise UsageError(f"With several extractors, say whose weights these are: --weights NAME={entry}")
            name = extractors[0]
            file = entry
        name = find_encoder(name).name
        if name not in extractors or name in files:
            raise UsageError(f"--weights {entry}: give at most one file for each of {', '.join(extractors)}.")
        files[name] = Path(file).expanduser()
    return files
