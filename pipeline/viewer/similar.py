"""A tile's nearest neighbours across the cohort. The search goes in short stretches, one store in memory at a time."""

import time
from contextlib import suppress

from wsi_pipeline.features.feature_set import load_features
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.stages.common.errors import PipelineError
from wsi_pipeline.stages.explain.neighbours import nearest_tiles
from wsi_pipeline.viewer.pictures import Pictures
from wsi_pipeline.viewer.results import Selection, Unknown

STRETCH = 1.0  # seconds
SHOWN, FROM_ONE_SLIDE = 18, 3  # A tile's own slide would otherwise fill the list.


def similar_tiles(selection: Selection, pictures: Pictures, name: str, tile: int, start: int) -> Json:
    """Return the best tiles of the slides from number `start` on, and how many slides have been searched by then."""
    if not (own := selection.slide(name).store) or tile >= own.record.tiles:
        raise Unknown(f"Tile {tile} of {name} has no stored features.")
    wanted, found, damaged = load_features(own).features[tile].copy(), list[Json](), []
    searched, deadline = start, time.monotonic() + STRETCH
    for other in selection.ids[start:]:
        searched += 1
        if (store := selection.slide(other).store) and store.record.identity == own.record.identity:
            try:
                nearest = nearest_tiles(load_features(store).features, wanted, FROM_ONE_SLIDE + (other == name))
            except Damaged:
                damaged.append(other)
                continue
            hits = [(row, cosine) for row, cosine in nearest if (other, row) != (name, tile)][:FROM_ONE_SLIDE]
            found += [{"slide": other, "tile": row, "similarity": cosine} for row, cosine in hits]
        if time.monotonic() > deadline:
            break
    best = sorted(found, key=lambda hit: -hit["similarity"])[:SHOWN]
    for other in {hit["slide"] for hit in best}:
        slide, pictured = selection.slide(other), False
        with suppress(PipelineError):
            pictured = bool(slide.grid and pictures.file(selection, other))
        best = [hit | {"pictured": pictured} if hit["slide"] == other else hit for hit in best]
    return {"tiles": best, "shown": SHOWN, "searched": searched, "total": len(selection.ids), "damaged": damaged}
