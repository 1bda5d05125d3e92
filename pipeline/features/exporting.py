"""Exporting a feature set in another tool's layout, without ever writing over a file."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.records import ExtractedStore, Foreign, ImportedStore
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.runner.console import ProgressDisplay, say, warn
from wsi_pipeline.runner.files import disk_errors
from wsi_pipeline.stages.common.errors import SlideError, UsageError, listing
from wsi_pipeline.stages.extract.interchange.bag import ForeignBag
from wsi_pipeline.stages.extract.interchange.finding import walk_bag_files
from wsi_pipeline.stages.extract.interchange.reading import read_bag
from wsi_pipeline.stages.extract.interchange.writing import Format, bag_files, write_bag


def export_set(features: FeatureSet, target: Path, format: Format, slide_mpp: float | None) -> list[SlideState]:
    """Write every bag of a set under `target`, and return the slides' states.

    Nothing is written if `target` holds other features of any of these slides. Files that are already right are kept,
    so an export that was stopped can be repeated.
    """
    source = features.source()
    existing = _files_by_slide(target)
    for slide in sorted(existing.keys() & features.stores.keys()):
        clash = _first_clash(_foreign_bag(source, slide, slide_mpp), existing[slide], target, format)
        if clash:
            raise UsageError(
                f"{target} holds other features of these slides, such as {clash}. "
                "Export to a new folder, or remove them yourself."
            )
    others = sorted(existing.keys() - features.stores.keys())
    if others:
        warn(f"{target} also holds files of slides that are not in {features.name}: {listing(others)}")

    states = []
    with disk_errors(target), ProgressDisplay("Export", len(features.stores), quiet=True) as display:
        for slide in features.stores:
            bag = _foreign_bag(source, slide, slide_mpp)
            try:
                write_bag(bag, target, format)
                state = SlideState(slide, "done", tiles=len(bag.features))
            except SlideError as error:
                state = SlideState(slide, "failed", message=str(error))
            states.append(state)
            display.finish(slide, state.message or "written", state.status == "failed")
    failed = sum(state.status == "failed" for state in states)
    say(f"Bags: {len(states) - failed} exported, {failed} failed, in {target}")
    return states


def _files_by_slide(target: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for file in walk_bag_files(target):
        slide = file.stem.removesuffix("_patches") if file.parent.name == "patches" else file.stem
        found[slide].append(file)
    return found


def _first_clash(bag: ForeignBag, existing: list[Path], target: Path, format: Format) -> Path | None:
    """Return a file of this slide that differs from the one to be written in its place, or that has other features."""
    try:
        planned = {file.path: file for file in bag_files(bag, target, format)}
    except SlideError:  # Nothing will be written for this slide.
        return None
    for path, file in planned.items():
        if path.exists() and not file.is_there():
            return path
    for path in existing:
        if path not in planned and path.parent.name != "patches" and not _holds_features_of(bag, path):
            return path
    return None


def _holds_features_of(bag: ForeignBag, path: Path) -> bool:
    """Tell whether a file in another layout has this bag's features, as they are or rounded to its own type."""
    try:
        theirs = read_bag(bag.id, path).features
    except SlideError:
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(bag.features.astype(theirs.dtype), theirs)


def _foreign_bag(source: BagSource, slide: str, slide_mpp: float | None) -> ForeignBag:
    store = source.store(slide).record
    if isinstance(store, ExtractedStore):
        size = {"level0_width": store.size[0], "level0_height": store.size[1]}
        overlap = {"overlap": round(store.overlap * store.identity.tile_size)}
        origin = Foreign(encoder=store.identity.extractor, source="wsi-pipeline", extra=size | overlap)
    else:
        assert isinstance(store, ImportedStore)
        origin = store.foreign
    if store.slide_mpp is None and origin.source == "stamp" and slide_mpp:
        raise UsageError("STAMP's coordinates were imported without a resolution. Import them again with --slide-mpp.")
    bag = source.load(slide)
    return ForeignBag(
        id=slide,
        features=bag.features,
        coords=bag.coords,
        footprint=bag.footprint,
        slide_mpp=store.slide_mpp or slide_mpp,
        tile_size=store.identity.tile_size,
        mpp=store.identity.mpp,
        encoder=origin.encoder,
        source=origin.source,
        extra=origin.extra,
    )
