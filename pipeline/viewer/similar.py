"""The tiles in a cohort that are most like a chosen one, by the cosine of their stored features.

The search goes in short stretches, one request each, with one slide's features in memory at a time.
"""

import time

import numpy as np

from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.stages.common.errors import PipelineError
from wsi_pipeline.viewer.pictures import Pictures
from wsi_pipeline.viewer.results import Selection, Unknown

STRETCH = 1.0  # seconds
SHOWN = 18
FROM_ONE_SLIDE = 3  # A tile's own slide would otherwise fill the list.
ROWS_AT_ONCE = 4096


def similar_tiles(selection: Selection, pictures: Pictures, name: str, tile: int, start: int) -> Json:
    """Search for one stretch, and return the best tiles and how many slides have been searched by then.

    Args:
        selection: The slides to search.
        pictures: Tells whether a tile that is found can be shown.
        name: The chosen tile's slide.
        tile: Its place in that slide's bag.
        start: The number of slides that earlier stretches have searched.
    """
    own = selection.slide(name)
    if not own.store or tile >= own.tile_count:
        raise Unknown(f"Tile {tile} of {name} has no stored features.")
    wanted = own.load_features()[tile].copy()
    hits = []
    damaged = []
    searched = start
    deadline = time.monotonic() + STRETCH
    for other_name in selection.ids[start:]:
        searched += 1
        other = selection.slide(other_name)
        if other.store and other.store.record.identity == own.store.record.identity:
            try:
                cosines = _cosines(other.load_features(), wanted)
            except Damaged:
                damaged.append(other_name)
                continue
            nearest = np.argsort(-cosines, kind="stable")
            if other_name == name:
                nearest = nearest[nearest != tile]
            for row in nearest[:FROM_ONE_SLIDE].tolist():
                hits.append({"slide": other_name, "tile": row, "similarity": float(cosines[row])})
        if time.monotonic() > deadline:
            break

    best: list[Json] = sorted(hits, key=lambda hit: hit["similarity"], reverse=True)[:SHOWN]
    pictured = {slide: _has_pictures(selection, pictures, slide) for slide in {hit["slide"] for hit in best}}
    return {
        "tiles": [hit | {"pictured": pictured[hit["slide"]]} for hit in best],
        "shown": SHOWN,
        "searched": searched,
        "total": len(selection.ids),
        "damaged": damaged,
    }


def _cosines(features: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    from sklearn.metrics.pairwise import cosine_similarity
    from sklearn.utils import gen_batches

    query = wanted[None].astype(np.float32)
    batches = gen_batches(len(features), ROWS_AT_ONCE)
    return np.concatenate([cosine_similarity(features[rows].astype(np.float32), query)[:, 0] for rows in batches])


def _has_pictures(selection: Selection, pictures: Pictures, name: str) -> bool:
    try:
        return bool(selection.slide(name).tiles and pictures.file(selection, name))
    except PipelineError:
        return False
