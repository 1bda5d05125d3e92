"""Exporting a feature set in another tool's layout."""

from pathlib import Path
from typing import Literal

from wsi_pipeline.features.feature_set import BagSource, FeatureSet, load_features
from wsi_pipeline.features.records import ExtractedStore, Foreign, ImportedStore, Store
from wsi_pipeline.features.roster_records import family
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.runner.console import ProgressDisplay, say, warn
from wsi_pipeline.runner.files import disk_errors, read_record, write_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job_records import ExportMarker
from wsi_pipeline.runner.stored import Stored
from wsi_pipeline.stages.common.errors import SlideError, UsageError, listing
from wsi_pipeline.stages.extract.interchange.bag import ForeignBag
from wsi_pipeline.stages.extract.interchange.writing import write_bag


def export_set(
    out: OutputFolder,
    features: FeatureSet,
    target: Path,
    format: Literal["clam", "trident", "stamp"],
    slide_mpp: float | None,
) -> list[SlideState]:
    """Write every bag of a set under `target`, and return the slides' states."""
    source = BagSource(out, features.name, features.stamps(list(features.stores)))
    states = []
    with disk_errors(target), ProgressDisplay("Export", len(features.stores), quiet=True) as display:
        _claim(target, features)
        for slide, store in features.stores.items():
            try:
                write_bag(_foreign(slide, source.store(slide), slide_mpp), target, format)
                state = SlideState(slide, "done", store.tiles)
            except SlideError as error:
                state = SlideState(slide, "failed", message=str(error))
            states.append(state)
            display.finish(slide, state.message or "written", state.status == "failed")
    failed = sum(state.status == "failed" for state in states)
    say(f"Bags: {len(states) - failed} exported, {failed} failed, in {target}")
    return states


def _claim(target: Path, features: FeatureSet) -> None:
    """Mark a folder as this set's export. Feature files that came from anywhere else are never written over."""
    path = target / ".wsi-pipeline-export.json"
    existing = {file.stem.removesuffix("_patches"): file for file in target.rglob("*") if file.suffix in (".h5", ".pt")}
    if (marker := read_record(path, ExportMarker)) and family(marker.features) == family(features.name):
        if others := sorted(existing.keys() - features.stores.keys()):
            warn(f"{target} also holds files of slides that are not in {features.name}: {listing(others)}")
    elif clash := next((file for slide, file in existing.items() if slide in features.stores), None):
        raise UsageError(f"{target} holds other features of these slides, such as {clash}. Export to a new folder.")
    write_record(path, ExportMarker(features=features.name))


def _foreign(slide: str, stored: Stored[Store], slide_mpp: float | None) -> ForeignBag:
    store, bag = stored.record, load_features(stored)
    if isinstance(store, ExtractedStore):
        size = dict(zip(("level0_width", "level0_height"), store.size, strict=True))
        origin = Foreign(encoder=store.identity.extractor, source="wsi-pipeline", extra=size)
    else:
        assert isinstance(store, ImportedStore)
        origin = store.foreign
    if store.slide_mpp is None and origin.source == "stamp" and slide_mpp:
        raise UsageError("STAMP's coordinates were imported without a resolution. Import them again with --slide-mpp.")
    geometry = (bag.coords, bag.footprint, store.slide_mpp or slide_mpp, store.identity.tile_size, store.identity.mpp)
    return ForeignBag(slide, bag.features, *geometry, **dict(origin))
