"""The keys under which a job's results are stored. Each covers its stage's version and the key before it."""

from pathlib import Path

from wsi_pipeline.features.records import Extraction
from wsi_pipeline.features.roster_records import Plan, Stage
from wsi_pipeline.runner.records import digest
from wsi_pipeline.settings.sections import Upstream
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.user_code import folder_safe
from wsi_pipeline.stages.extract.encoders.catalogue import find_encoder
from wsi_pipeline.stages.extract.encoders.weights import Weights, locate_weights
from wsi_pipeline.stages.extract.settings import ExtractSettings

# Raise a stage's version when a change to its code alters its results.
VERSIONS = {
    "segment": 1,
    "tile": 1,
    "extract": 1,
    "train": 1,
    "evaluate": 2,
    "predict": 3,
    "explain": 2,
    "embed": 1,
    "report": 2,
}


def make_plan(settings: Upstream, until: Stage, weights: list[Weights]) -> Plan:
    regions = [settings.segment.include is not None, settings.segment.exclude is not None]
    tissue = digest(VERSIONS["segment"], settings.slides.content(), settings.segment.content(), regions)
    tiles = digest(VERSIONS["tile"], tissue, settings.tile.content())
    sets = tuple(
        f"{folder_safe(each.spec.name)}-"
        + digest(VERSIONS["extract"], tiles, settings.extract.content(), each.spec.name, each.sha256)
        for each in weights
    )
    fallback, rule = settings.slides.fallback_mpp, settings.segment.ink_rule
    return Plan(
        until=until, tissue_key=tissue, tiles_key=tiles, feature_sets=sets, fallback_mpp=fallback, ink_rule=rule
    )


def feature_identity(settings: Upstream, weights: Weights) -> Extraction:
    tiling = {"tile_size": settings.tile.size, "mpp": settings.tile.mpp}
    return Extraction(
        extractor=weights.spec.name, weights_sha256=weights.sha256, **tiling, **settings.extract.content()
    )


def find_weights(settings: ExtractSettings, download: bool = True) -> list[Weights]:
    """Pair each extractor with its file. With several extractors, a file is given as NAME=FILE."""
    specs = {spec.name: spec for spec in map(find_encoder, settings.extractor)}
    if settings.precision == "int8" and (other := [name for name, spec in specs.items() if spec.pooling != "stage3"]):
        raise UsageError(f"--precision int8 is only for resnet50 and resnet50-clam. Leave it out for {other[0]}.")
    files: dict[str, Path] = {}
    for entry in settings.weights:
        name, _, file = entry.partition("=")
        if not file or Path(entry).exists():
            if len(specs) > 1:
                raise UsageError(f"With several extractors, say whose weights these are: --weights NAME={entry}")
            name, file = next(iter(specs)), entry
        name = find_encoder(name).name
        if name not in specs or name in files:
            raise UsageError(f"--weights {entry}: give at most one file for each of {', '.join(specs)}.")
        files[name] = Path(file).expanduser()
    return [locate_weights(spec, files.get(name), download) for name, spec in specs.items()]
