"""Features from and to other tools' folders."""

import hashlib
from pathlib import Path
from typing import Literal

import numpy as np

from wsi_pipeline.console import ProgressDisplay, say, warn
from wsi_pipeline.files import FORMAT, Record, digest, disk_errors, read_record, remove, unfinished, write_record
from wsi_pipeline.folder import OutputFolder, checked_name
from wsi_pipeline.job import open_job, shown
from wsi_pipeline.result import Result
from wsi_pipeline.settings import Settings
from wsi_pipeline.slidework.state import SlideState
from wsi_pipeline.stages.errors import SlideError, UsageError, listing
from wsi_pipeline.stages.extract.interchange.bag import ForeignBag
from wsi_pipeline.stages.extract.interchange.finding import find_bags
from wsi_pipeline.stages.extract.interchange.reading import read_bag
from wsi_pipeline.stages.extract.interchange.writing import write_bag
from wsi_pipeline.stages.extract.store import StoreWriter
from wsi_pipeline.stores import commit_store, load_features, sound_attributes
from wsi_pipeline.training.feature_sets import FeatureSet, choose_set, describe_identity, open_set, stored_sets


def import_folder(source: Path, name: str, encoder: str | None, settings: Settings) -> Result:
    files = find_bags(source)
    feature_set = f"{checked_name(name, '--as')}-{digest('import', name)}"
    with open_job(settings, "import") as job, job.folder.lock("import", feature_set):
        identity, cached = stored_sets(job.folder).get(feature_set), 0
        with ProgressDisplay("Import", len(files), quiet=True) as display:
            for slide, path in files.items():
                try:
                    bag = read_bag(slide, path, settings.slides.slide_mpp)
                    if len(bag.features):
                        identity = _checked_identity(bag, name, encoder, identity)
                        cached += not _store(job.folder.store(feature_set, slide), bag, identity)
                    status: Literal["done", "no_tissue"] = "done" if len(bag.features) else "no_tissue"
                    state = SlideState(slide, status, len(bag.features), warnings=list(bag.warnings))
                except SlideError as error:
                    state = SlideState(slide, "failed", message=str(error))
                job.result.slides.append(state)
                display.finish(slide, state.message or f"{state.tiles} tiles", state.status == "failed")
        for warning in dict.fromkeys(warning for state in job.result.slides for warning in state.warnings):
            warn(warning)
        if empty := [state.id for state in job.result.slides if state.status == "no_tissue"]:
            warn(f"{len(empty)} files hold no tiles, and are left out: {listing(empty)}")
        stored, failed = len(files) - len(empty) - cached - len(job.result.failed), len(job.result.failed)
        job.result.features.append(job.folder.feature_set(feature_set))
        say(f"Bags: {stored} imported, {cached} cached, {failed} failed, in {shown(job.result.features[0])}")
        return job.result


def export_set(target: Path, format: Literal["clam", "trident", "stamp"], settings: Settings) -> Result:
    if format not in ("clam", "trident", "stamp"):
        raise UsageError(f"--format {format}: choose clam, trident or stamp.")
    folder = OutputFolder(settings.out)
    folder.require()
    features, result = open_set(folder, choose_set(folder, settings)), Result(target)
    with disk_errors(target), ProgressDisplay("Export", len(features.stores), quiet=True) as display:
        _claim(target, features)
        for slide, attributes in features.stores.items():
            try:
                write_bag(_foreign(folder.store(features.name, slide), attributes, settings), target, format)
                state = SlideState(slide, "done", attributes["tiles"])
            except SlideError as error:
                state = SlideState(slide, "failed", message=str(error))
            result.slides.append(state)
            display.finish(slide, state.message or "written", state.status == "failed")
    say(f"Bags: {len(result.slides) - len(result.failed)} exported, {len(result.failed)} failed, in {target}")
    return result


def _claim(target: Path, features: FeatureSet) -> None:
    """Mark a folder as this set's export. Feature files that came from anywhere else are never written over."""
    marker = target / ".wsi-pipeline-export.json"
    if (read_record(marker) or {}).get("features") != features.name:
        existing = (path for path in target.rglob("*") if path.suffix in (".h5", ".pt"))
        if clash := next((path for path in existing if path.stem.removesuffix("_patches") in features.stores), None):
            raise UsageError(f"{target} holds other features of these slides, such as {clash}. Export to a new folder.")
        write_record(marker, {"features": features.name})


def _checked_identity(bag: ForeignBag, name: str, encoder: str | None, expected: Record | None) -> Record:
    """Features whose encoder nobody names are taken to match only those imported under the same name."""
    identity = {
        "imported_from": bag.source,
        "encoder": encoder or bag.encoder or f"unnamed, imported as {name}",
        "tile_size": bag.tile_size,
        "mpp": bag.mpp,
        "width": bag.features.shape[1],
    }
    if expected not in (None, identity):
        raise SlideError(
            f"it has {describe_identity(identity)}, but the set has {describe_identity(expected or {})}. "
            "Import it --as another name."
        )
    return identity


def _store(store: Path, bag: ForeignBag, identity: Record) -> bool:
    """Write a bag's store, and tell whether that was needed."""
    if bag.coords is not None and len(np.unique(bag.coords, axis=0)) < len(bag.coords):
        raise SlideError("two of its tiles have the same coordinates. Remove the repeated rows.")
    arrays = [bag.features] if bag.coords is None else [bag.features, bag.coords]
    content = digest([hashlib.sha256(array.tobytes()).hexdigest() for array in arrays])
    source = digest(content, bag.footprint, bag.slide_mpp)
    if (sound_attributes(store) or {}).get("source") == source:
        return False
    with np.errstate(over="ignore"):  # Another tool's values are never rounded.
        exact = (kind for kind in ("float16", "float32") if np.array_equal(bag.features.astype(kind), bag.features))
        dtype = next(exact, "float64")
    remove(partial := unfinished(store))
    writer = StoreWriter.create(partial, len(bag.features), bag.features.shape[1], dtype)
    writer.write(0, bag.features)
    attributes = {"format": FORMAT, "identity": identity, "settings": {}, "source": source, "fingerprint": content}
    attributes |= {"footprint": bag.footprint, "slide_mpp": bag.slide_mpp, "warnings": list(bag.warnings)}
    attributes["foreign"] = {"encoder": bag.encoder, "source": bag.source, "extra": bag.extra}
    writer.finish(len(bag.features), bag.coords, attributes)
    commit_store(partial, store)
    return True


def _foreign(store: Path, attributes: Record, settings: Settings) -> ForeignBag:
    stored, identity = load_features(store), attributes["identity"]
    origin = attributes.get("foreign") or {
        "encoder": identity["extractor"],
        "source": "wsi-pipeline",
        "extra": dict(zip(("level0_width", "level0_height"), attributes["size"], strict=True)),
    }
    if attributes["slide_mpp"] is None and origin["source"] == "stamp" and settings.slides.slide_mpp:
        raise UsageError("STAMP's coordinates were imported without a resolution. Import them again with --slide-mpp.")
    slide_mpp = attributes["slide_mpp"] or settings.slides.slide_mpp
    geometry = (stored.coords, stored.footprint, slide_mpp, identity["tile_size"], identity["mpp"])
    return ForeignBag(store.name.removesuffix(".zarr"), stored.features, *geometry, **origin)
