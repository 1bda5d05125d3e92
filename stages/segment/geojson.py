"""Outlines to and from the GeoJSON that QuPath opens, which counts pixels from the corner of the scanned area."""

import json
from typing import Any

import numpy as np
import shapely
from shapely import MultiPolygon
from shapely.geometry import shape

from wsi_pipeline.stages.segment.outlines import polygons_of

FORMAT_VERSION = 1
TISSUE = {"name": "Tissue", "color": [0, 160, 60]}


def tissue_geojson(
    outlines: MultiPolygon, origin: tuple[float, float] = (0, 0), qupath_class: dict[str, Any] = TISSUE
) -> dict[str, Any]:
    """Describe each piece of tissue as one QuPath annotation.

    Args:
        outlines: The pieces, in level-0 pixels.
        origin: The corner of the slide's scanned area, in level-0 pixels.
        qupath_class: The name and colour of their class.
    """
    shifted = shapely.transform(outlines, lambda points: points - origin)
    features = [
        {
            "type": "Feature",
            "geometry": json.loads(shapely.to_geojson(piece)),
            "properties": {"objectType": "annotation", "classification": qupath_class},
        }
        for piece in shifted.geoms
    ]
    return {
        "type": "FeatureCollection",
        "format_version": FORMAT_VERSION,
        "origin": [float(origin[0]), float(origin[1])],
        "features": features,
    }


def read_outlines(geojson: bytes, origin: tuple[float, float] = (0, 0)) -> MultiPolygon:
    """Read what `tissue_geojson` wrote, in level-0 pixels. `origin` is the corner of the slide's scanned area."""
    pieces = [shape(feature["geometry"]) for feature in json.loads(geojson)["features"]]
    placed = shapely.transform(np.array(pieces, object), lambda points: points + origin)
    return MultiPolygon(polygons_of([shapely.union_all(shapely.make_valid(placed, method="structure"))]))
