"""Segmenting and tiling one slide, and storing the results. Each record is written after its files."""

import io
import json
from pathlib import Path

import cv2
import numpy as np

from wsi_pipeline.engines.worker import Worker
from wsi_pipeline.files import Record, write_atomic, write_record
from wsi_pipeline.settings import Settings
from wsi_pipeline.slidework.identity import KnownSlide
from wsi_pipeline.slidework.state import StoredSlide
from wsi_pipeline.stages.segment.geojson import read_regions, tissue_geojson
from wsi_pipeline.stages.segment.outlines import apply_regions, trace
from wsi_pipeline.stages.segment.preview import draw_preview
from wsi_pipeline.stages.segment.tissue import find_tissue
from wsi_pipeline.stages.slides.geometry import TOLERANCE, check_size, footprint, resolve_mpp
from wsi_pipeline.stages.slides.overview import read_overview
from wsi_pipeline.stages.slides.slide import Slide
from wsi_pipeline.stages.tile.grid import tile_coordinates

INHERITED = ("source", "fingerprint", "fallback_mpp", "slide_mpp", "size", "bounds", "reader")


def segment_slide(slide: Slide, known: KnownSlide, stored: StoredSlide, settings: Settings, worker: Worker) -> Record:
    cv2.setNumThreads(worker.cores)
    told = settings.slides.model_copy(update={"slide_mpp": known.mpp or settings.slides.slide_mpp})
    resolution = resolve_mpp(slide.mpp, slide.objective, told)
    check_size(*slide.bounds[2:], resolution.mpp)
    origin = slide.bounds[:2]
    include, exclude = (read_regions(path, origin) if path else None for path in (known.include, known.exclude))

    overview = read_overview(slide, resolution.mpp, settings.segment.overview_mpp, worker.cores, worker.alive)
    found = find_tissue(overview.pixels, overview.downsample * resolution.mpp, settings.segment)
    scale = (overview.downsample, overview.downsample)
    detected = trace(found.mask, scale, overview.origin)
    outlines = apply_regions(detected, include, exclude)

    warnings = [resolution.warning, *found.warnings]
    if overview.damaged:
        warnings.append("some stored tiles are corrupt")
    if settings.segment.include and not include:
        warnings.append("no --include regions for this slide" + ("; all of its tissue is used" * (include is None)))
    height, width = overview.pixels.shape[:2]
    record = {
        "source": known.source,
        "fingerprint": known.fingerprint,
        "fallback_mpp": resolution.mpp if resolution.origin == "fallback" else None,
        "slide_mpp": resolution.mpp,
        "size": [slide.levels[0].width, slide.levels[0].height],
        "bounds": list(slide.bounds),
        "reader": slide.reader,
        "preview_extent": [*overview.origin, width * overview.downsample, height * overview.downsample],
        "tissue_mm2": outlines.area * resolution.mpp**2 / 1e6,
        "artefact_fraction": float(found.artefact_fraction),
        "empty": outlines.is_empty and ("no tissue found" if detected.is_empty else "your regions leave no tissue"),
        "warnings": [warning for warning in warnings if warning],
    }
    files = {
        ".geojson": json.dumps(tissue_geojson(outlines, origin)).encode(),
        ".jpg": draw_preview(overview.pixels, outlines, scale, overview.origin),
    }
    return _store(stored.tissue_file(".json"), record, files)


def tile_slide(tissue: Record, stored: StoredSlide, settings: Settings) -> Record:
    side = footprint(settings.tile.size, settings.tile.mpp, tissue["slide_mpp"])
    outlines = read_regions(stored.tissue_file(".geojson"), tissue["bounds"][:2])
    coords, warnings = tile_coordinates(outlines, side, settings.tile.min_tissue), list(tissue["warnings"])
    if tissue["slide_mpp"] > settings.tile.mpp * (1 + TOLERANCE):
        warnings.append(f"scanned at {tissue['slide_mpp']:.3g} µm/px, so tiles are upsampled to {settings.tile.mpp:g}")
    too_little = f"no tile is {settings.tile.min_tissue:.0%} tissue; lower --set tile.min_tissue to keep some"
    record = {name: tissue[name] for name in INHERITED} | {
        "tiles": len(coords),
        "footprint": side,
        "empty": not len(coords) and (tissue["empty"] or too_little),
        "warnings": warnings,
    }
    np.save(buffer := io.BytesIO(), coords)
    return _store(stored.tiles_file(".json"), record, {".npy": buffer.getvalue()})


def _store(path: Path, record: Record, files: dict[str, bytes]) -> Record:
    path.unlink(missing_ok=True)  # A replaced slide's record must not vouch for the new files.
    for suffix, content in files.items():
        write_atomic(path.with_suffix(suffix), content)
    write_record(path, record | {"files": {suffix: len(content) for suffix, content in files.items()}})
    return record
