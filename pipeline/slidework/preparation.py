"""Segmenting and tiling one slide, and storing the results. Each record is written after its files."""

import io
from dataclasses import asdict
from pathlib import Path

import numpy as np

from wsi_pipeline.engines.worker import Worker, watchdog
from wsi_pipeline.files import Record, write_atomic, write_record
from wsi_pipeline.settings import Settings
from wsi_pipeline.slidework.identity import KnownSlide
from wsi_pipeline.slidework.state import StoredSlide
from wsi_pipeline.stages.segment.geojson import read_regions
from wsi_pipeline.stages.segment.survey import SlideSurvey, survey_slide
from wsi_pipeline.stages.slides.geometry import TOLERANCE, footprint
from wsi_pipeline.stages.tile.grid import tile_coordinates

INHERITED = ("source", "fingerprint", "fallback_mpp", "slide_mpp", "size", "bounds", "reader")


def survey(known: KnownSlide, settings: Settings, worker: Worker) -> SlideSurvey:
    told = settings.slides.model_copy(update={"slide_mpp": known.mpp or settings.slides.slide_mpp})
    arguments = (known.path, told, settings.segment, (known.include, known.exclude), worker.cores)
    return worker.readers(settings.jobs.stall_seconds).call(survey_slide, *arguments, alive=watchdog.alive)


def store_tissue(found: SlideSurvey, known: KnownSlide, stored: StoredSlide) -> Record:
    record = {"source": known.source, "fingerprint": known.fingerprint, **asdict(found)}
    files = {".geojson": record.pop("geojson"), ".jpg": record.pop("preview")}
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
