"""A stored set of features, as training and prediction see it: no slide, encoder or network is needed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from wsi_pipeline.console import warn
from wsi_pipeline.files import Record, digest
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.settings import Settings
from wsi_pipeline.slidework.roster import read_roster
from wsi_pipeline.slidework.survey import planned_slides
from wsi_pipeline.stages.errors import StorageError, UsageError, listing
from wsi_pipeline.stages.extract.catalogue import find_encoder
from wsi_pipeline.stores import sound_attributes, store_attributes


@dataclass(frozen=True)
class FeatureSet:
    """`stores` holds each slide's store attributes."""

    name: str
    stores: dict[str, Record]

    def describe(self) -> Record:
        # Stores differ only in settings outside the key. One that needed a fallback resolution says what it was.
        first = max(self.stores.values(), key=lambda attributes: bool(attributes.get("fallback_mpp")))
        return {"name": self.name, **{key: first[key] for key in ("identity", "settings", "width")}}

    def stamps(self, slides: Sequence[str]) -> dict[str, str]:
        return {slide: stamp(self.stores[slide]) for slide in slides}


def stamp(attributes: Record) -> str:
    """Return a key that changes whenever a slide's bag does."""
    return digest(*(attributes.get(name) for name in ("source", "fallback_mpp", "tiles", "damaged_coords")))


def stored_sets(folder: OutputFolder) -> dict[str, Record]:
    """Return the identity of each set that has a store."""
    sets = {}
    for path in sorted((folder.root / "features").glob("*/")):
        if attributes := next(filter(None, map(store_attributes, path.glob("*.zarr"))), None):
            sets[path.name] = attributes["identity"]
    return sets


def choose_set(folder: OutputFolder, settings: Settings, fitting: Record | None = None) -> str:
    """Return the one set that --features names, that fits a model, or that the given settings leave."""
    sets = stored_sets(folder)
    if not sets:
        raise UsageError(f"{folder.root} holds no features. Make them with `run` or `import`, or check --out.")
    asked = _asked_for(settings)
    if settings.features in sets:
        return settings.features
    found = [name for name, identity in sets.items() if _fits(name, identity, settings.features, asked)]
    found = [name for name in found if sets[name] == fitting] or found
    if len(found) == 1:
        return found[0]
    choices = "".join(f"\n  {name}  ({describe_identity(sets[name])})" for name in found or sets)
    problem = "Several feature sets fit" if found else f"No feature set fits {settings.features or 'these settings'}"
    raise UsageError(f"{problem}. Choose one with --features:{choices}")


def open_set(folder: OutputFolder, name: str, only: Collection[str] | None = None) -> FeatureSet:
    """Check a set's stores. Those of slides that have since been replaced are left out."""
    paths = {path.name.removesuffix(".zarr"): path for path in sorted(folder.feature_set(name).glob("*.zarr"))}
    found = {slide: sound_attributes(path) for slide, path in paths.items() if only is None or slide in only}
    if damaged := [slide for slide, attributes in found.items() if not attributes]:
        raise StorageError(
            f"These stores in {folder.feature_set(name)} are damaged: {listing(damaged)}. "
            "Repeat the `run`, `extract` or `import` that made them, to rebuild them."
        )
    stores = {slide: attributes for slide, attributes in found.items() if attributes}
    _check_uniform(folder.feature_set(name), stores)
    stale = _stale(folder, name, stores)
    if stale:
        warn(f"Left out, as the slide or its regions were replaced after extraction; run it again: {listing(stale)}")
    if len(stale) == len(stores):
        raise UsageError(f"No slide has usable features in {name}. `wsi-pipeline status` says why.")
    return FeatureSet(name, {slide: stores[slide] for slide in sorted(stores.keys() - stale)})


def describe_identity(identity: Record) -> str:
    return ", ".join(f"{key} {str(value)[:12] if 'sha' in key else value}" for key, value in identity.items() if value)


def _stale(folder: OutputFolder, name: str, stores: dict[str, Record]) -> list[str]:
    """Return the slides that a later job saw with other bytes, regions or resolution than their stores'."""
    if not (planned := {slide.id: slide for slide in planned_slides(folder, name)}):
        return []
    latest = read_roster(folder)["slides"]
    return [
        slide
        for slide, attributes in stores.items()
        if slide in planned
        and (
            latest[slide]["fingerprint"] not in ("", attributes["fingerprint"])
            or planned[slide].source not in ("", attributes["source"])
        )
    ]


def _asked_for(settings: Settings) -> dict[str, list[object]]:
    asked: dict[str, list[object]] = {}
    if "extractor" in settings.extract.model_fields_set:
        asked["extractor"] = [find_encoder(name).name for name in settings.extract.extractor]
    for key, section, name in (
        ("tile_size", settings.tile, "size"),
        ("mpp", settings.tile, "mpp"),
        ("read", settings.extract, "read"),
    ):
        if name in section.model_fields_set:
            asked[key] = [getattr(section, name)]
    if "precision" in settings.extract.model_fields_set:
        asked["precision"] = [settings.extract.content().get("precision")]
    return asked


def _fits(name: str, identity: Record, named: str | None, asked: dict[str, list[object]]) -> bool:
    if named not in (None, name.rpartition("-")[0]):
        return False
    if named and "imported_from" in identity:
        return True  # Tiling and encoder flags describe this tool's extraction, not another's.
    return all(identity.get(key) in values for key, values in asked.items())


def _check_uniform(path: Path, stores: dict[str, Record]) -> None:
    kinds: dict[str, list[str]] = {}
    for slide, attributes in stores.items():
        kinds.setdefault(digest(attributes["identity"], attributes["width"]), []).append(slide)
    if len(kinds) > 1:
        odd = listing(min(kinds.values(), key=len))
        raise UsageError(f"{path} mixes features of different encoders or tilings. Move these stores out of it: {odd}")
