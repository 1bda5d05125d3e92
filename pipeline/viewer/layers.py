"""What is drawn over a slide: its tissue and tiles, and a model's attention and evidence. All is in level-0 pixels."""

import os
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.reports.case_page import CasePages
from wsi_pipeline.reports.maps.run_models import PredictedBag, RunModels
from wsi_pipeline.reports.maps.slide_pictures import SlideFinder
from wsi_pipeline.reports.maps.tile_scores import ColourScaleStep, TileScoresStep, evidence_to_show
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.step import ensure, find
from wsi_pipeline.runner.stored import Damaged, Place, Stored, seal
from wsi_pipeline.stages.common.errors import PipelineError, UsageError
from wsi_pipeline.stages.common.user_code import blaming_user_code
from wsi_pipeline.stages.explain.attention import SlideAttention
from wsi_pipeline.stages.segment.geojson import read_outlines
from wsi_pipeline.viewer.pictures import Pictures
from wsi_pipeline.viewer.results import Selection, Unknown
from wsi_pipeline.viewer.tile_layers import tile_layers

SECONDS_TO_WAIT = 0.5
UNTIL_FREE = -1

# One bag at a time: a reader who skips through ten slides must not start ten computations.
_computing = threading.Lock()


class StillComputing(Exception):
    """Another bag's maps are being computed just now."""


def slide_layers(selection: Selection, name: str, pictures: Pictures) -> Json:
    """Return what the slide page needs before any model is loaded. `problem` says why it cannot be zoomed into."""
    slide = selection.slide(name)
    tissue = slide.tissue
    layers: Json = {
        "version": slide.version,
        "mpp": slide.mpp,
        "bounds": slide.scan.bounds if slide.scan else None,
        "size": None,
        "problem": None,
        "preview": tissue and tissue.record.preview_extent,
        "tissue": tissue and flat_polygons(read_outlines(tissue.read(".geojson"), slide.origin)),
        "tiles": slide.tiles and slide.tiles.as_json(),
        "tile_layers": tile_layers(slide),
        "features": bool(slide.store),
        "predicted": name in selection.bags,
        "reviewable": slide.takes_regions,
    }
    try:
        zoom = pictures.zoom(selection, name)
    except (PipelineError, OSError) as error:
        return layers | {"problem": str(error)}
    layers["size"] = (zoom.width, zoom.height)
    if not slide.scan:  # Imported features say less than the file that --slides gave.
        layers["bounds"] = zoom.slide.bounds
        layers["mpp"] = slide.mpp or (zoom.slide.mpp and zoom.slide.mpp[0])
    return layers


def flat_polygons(area: shapely.Geometry) -> list[list[list[float]]]:
    """Return each polygon's rings, each as x, y, x, y and so on."""
    return [
        [shapely.get_coordinates(ring).round(1).ravel().tolist() for ring in shapely.get_rings(polygon)]
        for polygon in shapely.get_parts(area)
    ]


def model_layers(selection: Selection, name: str) -> Json:
    """Return a slide's attention and evidence, and compute them first if need be. May raise StillComputing."""
    run, bag, by_slide = _tile_scores(selection, name, SECONDS_TO_WAIT)
    attention = by_slide[name]
    return {
        "attention": attention.ranks.round(1).tolist(),
        "evidence": [[subject, _shortened(values)] for subject, values in attention.evidence.items()],
        "shown": evidence_to_show(run, bag),
        "strong": selection.strong_evidence,
        "unit": run.task.presenting.evidence_unit,
    }


def case_page(selection: Selection, name: str, finder: SlideFinder) -> str:
    """Return the page that `explain` writes for a slide's bag."""
    run, bag, attention = _tile_scores(selection, name, UNTIL_FREE)
    pictures = {slide: finder.pictures(run.bags, slide, selection.last_seen) for slide in attention}
    strong = selection.strong_evidence if attention[name].evidence else None
    return CasePages(run).page(bag, attention, pictures, strong)


def _tile_scores(
    selection: Selection, name: str, patience: float
) -> tuple[ScoredRun, PredictedBag, dict[str, SlideAttention]]:
    """Return the scores of all slides in this one's bag, and set the selection's colour scale."""
    models = selection.models
    if not models or name not in selection.bags:
        raise Unknown(f"This run made no prediction for {name}.")
    run = models.run
    bag = selection.bags[name]
    try:
        model_key = models.saved.key
    except (UsageError, Damaged):  # The model or a user's code is not at hand, but what it made earlier may be.
        model_key = None
    step = TileScoresStep.of(run, bag, model_key)
    with ExitStack() as scratch:
        by_slide = step.by_slide(_find_or_compute(step, models, scratch, patience))
        if by_slide[name].evidence and not selection.strong_evidence:
            scale = _find_or_compute(ColourScaleStep.of(run, model_key), models, scratch, patience)
            selection.strong_evidence = scale.record.strong
    return run, bag, by_slide


def _shortened(values: np.ndarray) -> list[float]:
    """Keep five figures of the largest, which makes a large slide's answer a third as long."""
    largest = np.abs(values).max() or 1
    return values.round(4 - int(np.floor(np.log10(largest)))).tolist()


def _find_or_compute(
    step: TileScoresStep | ColourScaleStep, models: RunModels, scratch: ExitStack, patience: float
) -> Stored[Any]:
    """Return a step's result. In a read-only folder, such as a colleague's, it lasts only as long as `scratch`."""
    stored: Stored[Any] | None = find(step, thorough=True)
    if stored:
        return stored
    if not _computing.acquire(timeout=patience):
        raise StillComputing
    try:
        with blaming_user_code():
            if os.access(step.run.path, os.W_OK):
                step.folder.prepare()
                return ensure(step, models)
            folder = Path(scratch.enter_context(tempfile.TemporaryDirectory()))
            return Stored(Place(folder, "record"), seal(folder, "record", step.fill(folder, models)))
    finally:
        _computing.release()
