"""What is drawn over a slide. Every position is in level-0 pixels."""

import os
import tempfile
import threading
from pathlib import Path

import numpy as np
import shapely

from wsi_pipeline.reports.maps.evidence import EvidenceStep
from wsi_pipeline.reports.records import TileScoresRecord
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.step import ensure, find
from wsi_pipeline.runner.stored import Place, Stored, seal
from wsi_pipeline.stages.common.errors import PipelineError, UsageError
from wsi_pipeline.stages.common.user_code import blaming_user_code
from wsi_pipeline.stages.segment.geojson import read_regions
from wsi_pipeline.viewer.pictures import Pictures
from wsi_pipeline.viewer.results import Selection, Unknown

PATIENCE = 0.5  # seconds

# One bag at a time: a reader who skips through ten slides must not start ten computations.
_computing = threading.Lock()


def slide_layers(selection: Selection, name: str, pictures: Pictures) -> Json:
    slide = selection.slide(name)
    scan, tissue, grid = slide.scan, slide.tissue, slide.grid
    about: Json = {"version": slide.version, "mpp": None, "bounds": None, "size": None, "problem": None}
    if scan:
        about |= {"mpp": scan.slide_mpp, "bounds": scan.bounds}
    elif slide.scene and slide.scene.in_slide_pixels:
        about["mpp"] = slide.scene.store.slide_mpp
    try:
        zoom = pictures.zoom(selection, name)
        about["size"] = zoom.width, zoom.height
        if not scan:
            about |= {"mpp": about["mpp"] or (zoom.slide.mpp and zoom.slide.mpp[0]), "bounds": zoom.slide.bounds}
    except (PipelineError, OSError) as error:
        about["problem"] = str(error)
    return about | {
        "preview": tissue and tissue.record.preview_extent,
        "tissue": tissue and polygons(read_regions(tissue.place.file(".geojson"), tissue.record.bounds[:2])),
        "tiles": grid and {"corners": grid[0].ravel().tolist(), "side": grid[1]},
        "features": bool(slide.store),
        "predicted": name in selection.bags,
        "reviewable": bool(scan),
    }


def polygons(shapes: shapely.Geometry) -> list[list[list[float]]]:
    """Return each polygon's rings, each as x, y, x, y and so on."""
    rings = map(shapely.get_rings, shapely.get_parts(shapes))
    return [[shapely.get_coordinates(ring).round(1).ravel().tolist() for ring in each] for each in rings]


def model_layers(selection: Selection, name: str) -> Json | None:
    """Return a slide's attention and evidence, or None if another bag's are being computed just now."""
    if not selection.run or not selection.attender or name not in selection.bags:
        raise Unknown(f"This run made no prediction for {name}.")
    run, attender, (part, sample) = selection.run, selection.attender, selection.bags[name]
    try:
        model = attender.saved.key
    except UsageError:  # A user's aggregator is not at hand, but what it made earlier may be.
        model = None
    step = EvidenceStep.of(run, part, sample, model)
    with tempfile.TemporaryDirectory() as scratch:
        if not (stored := find(step, thorough=True)):
            if not _computing.acquire(timeout=PATIENCE):
                return None
            try:
                with blaming_user_code():
                    stored = _computed(step, selection, Path(scratch))
            finally:
                _computing.release()
        found = step.slides(stored)[name]
    return {
        "attention": found.ranks.round(1).tolist(),
        "evidence": [[subject, _shortened(values)] for subject, values in found.evidence.items()],
        "shown": run.task.presenting.evidence_to_show(np.array(stored.record.output), run.record.classes, part.extras),
        "strong": run.task.presenting.strong_evidence(run.predictions),
        "unit": run.task.presenting.evidence_unit,
    }


def _shortened(values: np.ndarray) -> list[float]:
    """Keep five figures of the largest, which makes a large slide's answer a third as long."""
    return values.round(4 - int(np.floor(np.log10(np.abs(values).max() or 1)))).tolist()


def _computed(step: EvidenceStep, selection: Selection, scratch: Path) -> Stored[TileScoresRecord]:
    """A folder that may only be read, such as a colleague's, keeps nothing."""
    assert selection.attender
    if os.access(step.run.path, os.W_OK):
        step.folder.prepare()
        return ensure(step, selection.attender)
    return Stored(Place(scratch, "record"), seal(scratch, "record", step.fill(scratch, selection.attender)))
